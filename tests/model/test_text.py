"""Tokenizer, detokenizer, stop strings and templates. `tokenizers` and transformers are the oracles."""

from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from commutator.model.chat.template import ChatTemplate
from commutator.model.text.detokenizer import Detokenizer, Vocabulary
from commutator.model.text.stops import StopFinder
from commutator.model.text.tokenizer import Tokenizer
from commutator.protocol.errors import RequestError, SetupError
from commutator.protocol.messages import unpack_tokens
from tests.support.models import byte_tokenizer


@pytest.fixture(scope="module")
def pair(chat_gpt2):
    definition = (Path(chat_gpt2.folder) / "tokenizer.json").read_text()
    ours = Tokenizer(definition)
    assert ours.speed_up()
    return ours, tokenizers.Tokenizer.from_str(definition)


def detokenize(vocabulary, ids):
    detokenizer = Detokenizer(vocabulary)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@given(st.lists(st.text(max_size=6) | st.sampled_from([" ", "  ", "\n", "12", "'s", "<|im_end|>"])).map("".join))
def test_the_fast_tokenizer_gives_the_reference_ids(pair, text):
    ours, reference = pair
    assert unpack_tokens(ours.encode(text, add_special_tokens=True)).tolist() == reference.encode(text).ids


@given(st.lists(st.integers(0, 300) | st.integers(0, 50300), max_size=20))
def test_streamed_text_equals_a_full_decode(pair, ids):
    ours, reference = pair
    assert "".join(detokenize(ours.vocabulary, ids)) == reference.decode(ids)


def test_a_character_appears_when_its_last_byte_does():
    assert detokenize(Vocabulary(byte_tokenizer()), "한🙂".encode()) == ["", "", "한", "", "", "", "🙂", ""]


@pytest.mark.parametrize("with_bytes", [False, True])
def test_sentencepiece_keeps_the_leading_space(with_bytes):
    pieces = ["▁big", "▁world", "s", "<0xC3>", "<0xA9>"]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    llama = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(llama) if with_bytes else decoders.Metaspace()
    text = "".join(detokenize(Vocabulary(tokenizer), range(5 if with_bytes else 3)))
    assert text == (" big worldsé" if with_bytes else " big worlds")


def test_a_tokenizer_that_fastokens_lacks_still_works_and_never_truncates():
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"<s>": 0, "a": 1, "?": 2}, unk_token="?"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(2)
    ours = Tokenizer(tokenizer.to_str())
    assert not ours.speed_up()
    assert list(unpack_tokens(ours.encode("A a b", add_special_tokens=True))) == [0, 1, 1, 2]
    assert list(unpack_tokens(ours.encode("A a b", add_special_tokens=False))) == [1, 1, 2]


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3))
def test_stop_strings_cut_at_the_same_place_however_text_arrives(pieces, stops):
    text = "".join(pieces)
    ends = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    finder, shown = StopFinder(stops), ""
    for piece in pieces:
        shown += finder.push(piece)
        if finder.found:
            break
    assert bool(finder.found) == bool(ends)
    assert shown + finder.flush() == (text[: min(ends)[1]] if ends else text)


def test_only_a_possible_start_of_a_stop_is_held_back():
    finder = StopFinder(["END"])
    assert [finder.push(piece) for piece in ("Even E", "N", "x")] == ["Even ", "", "ENx"]


@pytest.mark.parametrize(
    "source",
    [
        None,
        "{{ messages | tojson }} {{ messages[0] | tojson(indent=2) }} {{ eos_token }} {{ strftime_now('%%') }}",
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}\n  {% endgeneration %}\n{% break %}{% endfor %}",
        "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}",
    ],
)
def test_templates_render_as_in_transformers(chat_gpt2, source):
    reference = AutoTokenizer.from_pretrained(chat_gpt2.folder)
    messages = [{"role": "user", "content": "it's <é> {{ 1 }}"}, {"role": "assistant", "content": "b"}]
    expected = reference.apply_chat_template(messages, chat_template=source, tokenize=False, add_generation_prompt=True)
    assert ChatTemplate(source or reference.chat_template, {"eos_token": "<|im_end|>"}).render(messages) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [("{{ raise_exception('bad order') }}", "bad order"), ("{{ messages.__class__.__mro__ }}", "unsafe")],
)
def test_a_template_that_fails_refuses_the_request(source, message):
    with pytest.raises(RequestError, match=message):
        ChatTemplate(source, {}).render([])


def test_a_broken_template_names_its_line():
    with pytest.raises(SetupError, match="line 2"):
        ChatTemplate("a\n{% if %}", {})
