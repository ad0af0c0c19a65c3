import codecs
import json
import shutil
from pathlib import Path

import pytest

from commutator.model.card import ModelCard
from commutator.model.folder import ModelFolder
from commutator.protocol.errors import SetupError
from tests.support.hub import IM_END
from tests.support.models import END, write_tiny_folder


def test_a_chat_models_folder(chat_gpt2):
    folder = ModelFolder(chat_gpt2.folder)
    spec = folder.token_spec(folder.context_length(None), 16)
    assert (spec.context_length, spec.vocab_size, spec.eos_token_ids) == (2048, 50259, (IM_END,))
    assert spec.special_tokens["bos_token"] == "<|im_start|>"
    assert set(spec.files) == {"tokenizer.json", "chat_template.jinja"}


def test_end_tokens_are_gathered_from_every_file(tmp_path):
    write_tiny_folder(tmp_path, eos_token_id=1, text_config={"eos_token_id": 2, "max_position_embeddings": 77})
    (tmp_path / "generation_config.json").write_bytes(codecs.BOM_UTF8 + b'{"eos_token_id": [3, 4]}\r\n')
    folder = ModelFolder(tmp_path)
    assert folder.token_spec(77, 16).eos_token_ids == (1, 2, 3, 4, END)
    assert folder.context_length(None) == 77


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", "found"),
        ("chat_template.json", '{"chat_template": "found"}'),
        ("tokenizer_config.json", json.dumps({"chat_template": [{"name": "default", "template": "found"}]})),
    ],
)
def test_the_template_is_found_wherever_it_is(tmp_path, name, content):
    (write_tiny_folder(tmp_path, template=None) / name).write_text(content)
    assert ModelFolder(tmp_path).files["chat_template.jinja"] == b"found"


def test_vocab_and_merges_are_enough(chat_gpt2, tmp_path):
    for name in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copy(Path(chat_gpt2.folder) / name, tmp_path)
    text = "Hello there<|im_end|>"
    assert ModelFolder(tmp_path).tokenizer.encode(text).ids == ModelFolder(chat_gpt2.folder).tokenizer.encode(text).ids


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "looked for tokenizer.json, vocab.json"),
        ("tokenizer.json", "version 1", "tokenizer.json is damaged"),
        ("config.json", "{\n,}", "config.json is not valid JSON.*line 2"),
        ("generation_config.json", "[]", "must hold a JSON object"),
        ("chat_template.jinja", "{% if", "chat template has an error"),
    ],
)
def test_a_damaged_folder_says_which_file(tmp_path, name, content, message):
    file = write_tiny_folder(tmp_path) / name
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(SetupError, match=message):
        ModelFolder(tmp_path).check()


def test_the_context_may_be_shortened_and_only_yarn_lengthens_it(tmp_path):
    folder = ModelFolder(write_tiny_folder(tmp_path))
    assert folder.context_length(100) == 100
    with pytest.raises(SetupError, match="more than this model's 1024"):
        folder.context_length(1025)
    write_tiny_folder(tmp_path, rope_scaling={"type": "yarn", "factor": 4.0})
    assert ModelFolder(tmp_path).context_length(None) == 4096


def test_the_card_follows_content_and_not_location(tmp_path):
    def card(name, block_size=16, **options):
        folder = ModelFolder(write_tiny_folder(tmp_path / name, **options))
        return ModelCard(1, "m", folder.token_spec(100, block_size))

    assert card("a") == card("b")
    assert card("a") not in (card("c", template="other"), card("d", block_size=32))
