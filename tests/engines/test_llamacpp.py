import codecs
import os

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from commutator.engines.llamacpp.lost_tokens import LostTokens
from commutator.engines.registry import prepare_engine
from commutator.model.folder import ModelFolder
from commutator.model.text.detokenizer import _ALPHABET, Vocabulary
from commutator.protocol.errors import SetupError
from tests.support.engines import spec_for
from tests.support.models import TEMPLATE


@pytest.fixture(scope="module")
def tokenizer(chat_gpt2):
    return ModelFolder(chat_gpt2.folder).tokenizer


@pytest.fixture(scope="module")
def recover(tokenizer):
    vocabulary, lost = Vocabulary(tokenizer), LostTokens(tokenizer)

    def recover(tokens):
        """Streams them as llama-server does."""
        received, pending, missing = [], b"", 0
        for token in tokens:
            pending += vocabulary.bytes_of(token)
            if codecs.utf_8_decode(pending, "replace", False)[1] < len(pending):
                missing += 1
                continue
            received += lost.before(token, pending.decode(errors="replace"), missing) if missing else []
            received.append(token)
            pending, missing = b"", 0
        return received + lost.at_the_end(missing)

    return recover


@given(st.text(st.characters(min_codepoint=32, exclude_categories=["Cs", "Cc"])))
def test_dropped_tokens_are_found_again(tokenizer, recover, text):
    tokens = tokenizer.encode(text).ids
    recovered = recover(tokens)
    assert (tokenizer.decode(recovered), len(recovered)) == (tokenizer.decode(tokens), len(tokens))


def test_broken_characters_keep_their_place(tokenizer, recover):
    tokens = tokenizer.encode("a𝄞").ids[:-1] + tokenizer.encode(" b한").ids[:-1]
    assert tokenizer.decode(recover(tokens)) == tokenizer.decode(tokens) == "a\ufffd b\ufffd"


@pytest.fixture
def write_gguf(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def write(name="tiny.gguf", split="llama-bpe", context=512, bos=257):
        writer = gguf.GGUFWriter(tmp_path / name, "llama")
        writer.add_context_length(context)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(split)
        writer.add_token_list([*sorted(_ALPHABET, key=_ALPHABET.get), "hi", "<s>", "<|eot_id|>", "</s>"])
        writer.add_token_types([1] * 257 + [3] * 3)
        writer.add_token_merges(["h i"])
        writer.add_bos_token_id(bos)
        writer.add_eos_token_id(259)
        writer.add_chat_template(TEMPLATE)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        return tmp_path / name

    return write


async def test_a_card_comes_from_the_gguf_alone(stack, write_gguf):
    spec = prepare_engine(spec_for("echo_core", write_gguf("tiny-00001-of-00002.gguf"), "--delay-ms", 0, name=""))
    await stack.add_worker(spec)
    tokens = stack.catalog.models["tiny"][0].card.tokens
    assert (tokens.context_length, tokens.eos_token_ids, tokens.vocab_size) == (512, (258, 259), 260)
    assert (await stack.chat(model="tiny")).choices[0].message.content == "user: helloassistant: "
    assert spec.folder.tokenizer.encode("hi é").ids == [257, 256, 32, 0xC3, 0xA9]


def test_a_changed_file_is_read_again(write_gguf):
    assert spec_for("sim", write_gguf()).folder.context_length(None) == 512
    os.utime(path := write_gguf(context=256), ns=(1, 1))
    assert spec_for("sim", path).folder.context_length(None) == 256


def test_a_start_token_that_is_typed_as_ordinary_needs_no_conversion(write_gguf):
    folder = spec_for("sim", write_gguf(bos=256)).folder
    assert (folder.tokenizer_folder, folder.tokenizer.encode("a").ids) == (folder.path, [256, 97])


def test_an_unknown_tokenizer_is_not_guessed_at(write_gguf):
    assert not spec_for("sim", write_gguf(split="new")).folder.has_tokenizer


@pytest.mark.parametrize("length", [0, 3, 30, 400])
def test_a_file_that_was_cut_short_is_explained(write_gguf, length):
    path = write_gguf()
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(SetupError, match="not a whole GGUF"):
        prepare_engine(spec_for("sim", path))
