"""Real models' chat templates, as the `trl` package carries them."""

import json
import re
from importlib.metadata import distribution

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from commutator.model.chat.format import ChatFormat
from commutator.model.chat.template import ChatTemplate
from commutator.model.parsing.parser import detect_parsers
from commutator.protocol.errors import RequestError
from commutator.protocol.openai import ChatRequest
from tests.support.parsing import parse, syntax_for

TEMPLATES = {
    file.stem: file.read_text()
    for file in distribution("trl").files
    if file.suffix == ".jinja" and not file.stem.endswith("_training")
}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "it's <é>", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "Zürich & co", "days": 2}
QUESTION = {"role": "user", "content": "Rain?"}
CHAT = [QUESTION, {"role": "assistant", "content": "Where?"}, {"role": "user", "content": "Here 🙂"}]
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "wet"}


def calling(arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def theirs(source, messages, tools=None):
    try:
        return render_jinja_template([messages], tools, chat_template=source, add_generation_prompt=True, **SPECIAL)[0][
            0
        ]
    except Exception:
        return None


def ours(source, messages, **options):
    return ChatFormat(source, None, SPECIAL, detect_parsers(source)[0]).render(
        ChatRequest.parse({"messages": messages, **options})
    )


def test_there_are_many():
    assert len(set(TEMPLATES.values())) > 60


@pytest.mark.parametrize("name", TEMPLATES)
def test_rendering_equals_transformers(name):
    source = TEMPLATES[name]
    template = ChatTemplate(source, SPECIAL)
    for messages, tools in [
        (CHAT, None),
        ([{"role": "system", "content": "Be brief."}, *CHAT], TOOLS),
        ([QUESTION, calling(ARGUMENTS), RESULT], TOOLS),
    ]:
        try:
            text = template.render(messages, {"tools": tools})
        except RequestError:
            text = None
        assert text == theirs(source, messages, tools)
    # A request gives that same prompt, wherever the template can show it.
    as_parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in CHAT]
    assert ours(source, CHAT) == next(
        text for text in (theirs(source, CHAT), theirs(source, as_parts)) if "Rain" in (text or "")
    )
    expected = theirs(source, [QUESTION, calling(ARGUMENTS), RESULT], TOOLS) or ""
    if all(word in expected for word in ("integer", "rich", "wet")) and "{'city" not in expected:
        assert ours(source, [QUESTION, calling(json.dumps(ARGUMENTS)), RESULT], tools=TOOLS) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_template_loses_a_tool_a_call_or_a_result(name):
    text = ours(TEMPLATES[name], [QUESTION, calling(json.dumps(ARGUMENTS)), RESULT], tools=TOOLS)
    assert all(word in text for word in ("days", "Rain?", "rich ", "wet"))
    assert '\\"city' not in text


def turn(role, text, **more):
    return {"role": role, "content": text, **more}


def both_calls():
    calls = [{**calling(f'{{"city": "word{n}"}}')["tool_calls"][0], "id": f"call_{n}"} for n in (1, 2)]
    return [
        turn("assistant", None, tool_calls=calls),
        *(turn("tool", f"word{n + 2}", tool_call_id=f"call_{n}") for n in (1, 2)),
    ]


HABITS = {
    "two system messages": [turn("system", "word1"), turn("developer", "word2"), turn("user", "word3")],
    "two user messages": [turn("user", "word1"), turn("user", "word2")],
    "parallel calls": [QUESTION, *both_calls()],
    "text after a result": [QUESTION, calling("{}"), {**RESULT, "content": "word1"}, turn("user", "word2")],
    "a call that was cut short": [QUESTION, calling('{"city": "word1'), RESULT],
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_template_refuses_or_drops_what_agents_send(name):
    chat = ChatFormat(TEMPLATES[name], None, SPECIAL, detect_parsers(TEMPLATES[name])[0])
    bare_tool = {"type": "function", "function": {"name": "weather"}}
    for habit, messages in HABITS.items():
        text = chat.render(ChatRequest.parse({"messages": messages, "tools": [bare_tool]}))
        assert set(re.findall(r"word\d", text)) == set(re.findall(r"word\d", str(messages))), habit


@pytest.mark.parametrize(
    ("name", "parsers"),
    {
        "qwen2_5": ("hermes", None),
        "qwen3": ("hermes", "qwen3"),
        "qwen3_coder": ("qwen3_coder", None),
        "qwen3_5_think": ("qwen3_coder", "qwen3"),
        "llama3_1": ("llama3_json", None),
        "deepseekv3": ("deepseek_v3", "qwen3"),
        "mistral_medium_3_5": ("mistral", "mistral"),
        "lfm2_2_5": ("pythonic", "qwen3"),
        "gptoss": ("harmony", "gpt_oss"),
        "glm4moe": (None, "qwen3"),
        "smollm2": (None, None),
    }.items(),
)
def test_parsers_are_chosen_from_the_template(name, parsers):
    assert detect_parsers(TEMPLATES[name]) == parsers


@pytest.mark.parametrize("name", [name for name, source in TEMPLATES.items() if detect_parsers(source)[0]])
def test_the_chosen_parser_reads_the_calls_that_the_template_writes(name):
    source = TEMPLATES[name]
    if not ChatFormat(source, None, SPECIAL, detect_parsers(source)[0])._shows_calls:
        assert "weather" in ours(source, [QUESTION, calling("{}"), RESULT], tools=TOOLS)
        return
    both = ours(source, [QUESTION, calling(json.dumps(ARGUMENTS))], tools=TOOLS, add_generation_prompt=False)
    # Without what opens the assistant's turn, where a call has no opener of its own.
    answer = both[both.rindex("Rain?") :].rpartition("<|end_header_id|>")[2]
    _, _, calls = parse(syntax_for(detect_parsers(source)[0], None, {"weather": PARAMETERS}), answer)
    assert [(tool, json.loads(arguments)) for tool, arguments in calls] == [("weather", ARGUMENTS)]
