import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commutator.model.parsing.calls import CALL_FORMATS
from commutator.model.parsing.parser import HARMONY, REASONING_FORMATS, Syntax
from tests.support.parsing import WRITERS, parse, syntax_for

TOOLS = {"f": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}, "g": {}}
FORMATS = list(WRITERS)
MARKERS = sorted({marker for name in FORMATS for marker in syntax_for(name, "granite", TOOLS).markers})
FRAGMENTS = [*MARKERS, *"{}[]()\"\\',:= \nfgé", '"name"', '"arguments"', '"f"', "f(", "<parameter=s>", "</parameter>"]
FRAGMENTS += ["</function>", "<function=f>", "to=functions.f", "analysis", "final", "```json", "\\u00e9", "True", "1"]
SOUP = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
CUTS = st.lists(st.integers(1, 9), min_size=1)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("name", FORMATS)
@given(st.text(max_size=20) | st.sampled_from(["a</tool_call>b", 'x"}\\', "</parameter> y"]), VALUES, CUTS)
@settings(max_examples=40)
def test_every_format_gives_its_calls_back_however_it_is_cut(name, text, value, cuts):
    calls = [("f", {"s": text, "n": 7, "o": [value]}), ("g", {})]
    content, reasoning, found = parse(syntax_for(name, None, TOOLS), WRITERS[name](calls), cuts)
    assert (content, reasoning, [(tool, json.loads(arguments)) for tool, arguments in found]) == ("", "", calls)


@pytest.mark.parametrize("name", FORMATS)
@given(st.data(), st.sampled_from([None, *REASONING_FORMATS]), st.booleans(), SOUP, CUTS)
@settings(max_examples=120)
def test_no_cut_changes_the_result_even_of_broken_output(name, data, reasoning, hide, soup, cuts):
    whole = WRITERS[name]([("f", {"s": "a\nb", "o": {"k": [1]}})])
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(whole))] * 2)))
    text = data.draw(st.sampled_from(["", "<think>\nhm\n</think>\n\n", " Sure. "])) + whole[:start] + soup + whole[end:]
    syntax = syntax_for(name, reasoning, TOOLS)
    hidden = syntax.markers if hide else ()
    assert parse(syntax, text, cuts, hidden) == parse(syntax, text, [len(text) + 1], hidden)


@pytest.mark.parametrize("name", CALL_FORMATS)
@given(
    st.text() | st.sampled_from(['{"name": "Ada", "age": 3}', "[1, 2]", "print(x) is f", '{"a": 1} ', " a <b "]), CUTS
)
@settings(max_examples=40)
def test_plain_answers_pass_unchanged(name, text, cuts):
    assert parse(syntax_for(name, "qwen3", TOOLS), text, cuts) == (text, "", [])


@pytest.mark.parametrize("name", FORMATS)
def test_half_of_a_long_argument_arrives_before_the_rest(name):
    text = WRITERS[name]([("f", {"s": "first half, second half"})])
    _, _, ((tool, arguments),) = parse(syntax_for(name, None, TOOLS), text[: text.index(" second")], last=False)
    assert (tool, arguments) == ("f", '{"s": "first half,')


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", 'So:\n<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>\n', "So:", ['{"n": 1}']),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}}</tool_call>', "", ['{"n": 1}']),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a\nb"}', "", ['{"s": "a\\nb"}']),
        ("hermes", '<tool_call>{"name": "g"}</tool_call> Done.', "Done.", ["{}"]),
        ("qwen3_coder", "Use the <function=f> tag", "Use the <function=f> tag", []),
        (
            "qwen3_coder",
            "<function=f><parameter=s>\nx\n<parameter=n>\n1\n</function>\n</tool_call>",
            "",
            ['{"s": "x", "n": 1}'],
        ),
        ("qwen3_coder", "<function=f><parameter=o>['a', True]</parameter></function>", "", ['{"o": ["a", true]}']),
        ("llama3_json", '{"name": "f", "summary": "x"}', '{"name": "f", "summary": "x"}', []),
        ("pythonic", "f(city) returns it", "f(city) returns it", []),
        ("hermes", "Use <tool_call> tags.", "Use <tool_call> tags.", []),
        (
            "qwen3_coder",
            "<function=f><parameter=s>12</parameter><parameter=n>12</parameter></function>",
            "",
            ['{"s": "12", "n": 12}'],
        ),
        ("pythonic", "[f(s='it\\'s', o=(1, None,), n=-2.)]", "", ['{"s": "it\'s", "o": [1, null], "n": -2.0}']),
        (
            "llama3_json",
            '<|python_tag|>{"type": "function", "name": "g", "parameters": {}}; {"name": "g"}',
            "",
            ["{}", "{}"],
        ),
        ("mistral", '[TOOL_CALLS] [{"name": "g", "arguments": {}, "id": "abc"}]', "", ["{}"]),
    ],
)
def test_what_models_really_write(name, text, content, calls):
    said, _, found = parse(syntax_for(name, None, TOOLS), text)
    assert (said, [arguments for _, arguments in found]) == (content, calls)


@pytest.mark.parametrize(
    ("name", "text", "opened"),
    [
        ("qwen3", "<think>\nwhy\n</think>\n\nso", False),
        ("qwen3", "why\n</think>\n\nso", True),
        ("deepseek_r1", "<think>why</think>so", True),
        ("granite", "<think>why</think><response>so</response>", False),
        ("granite", "Here is my thought process:\nwhy\nHere is my response:\nso", False),
        ("mistral", "[THINK]why[/THINK]so", False),
    ],
)
def test_reasoning_is_kept_apart(name, text, opened):
    assert parse(Syntax(reasoning=REASONING_FORMATS[name], starts_reasoning=opened), text) == ("so", "why", [])


def test_harmony_has_reasoning_answer_and_calls():
    text = "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>so<|return|>"
    assert parse(syntax_for(HARMONY, None, {}), text) == ("so", "why", [])


def test_a_special_marker_out_of_place_is_never_shown():
    syntax = syntax_for("hermes", "qwen3", TOOLS)
    assert parse(syntax, "a</think>b<tool_call>c</tool_call>", hidden=syntax.markers) == ("abc", "", [])
