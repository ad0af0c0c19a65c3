"""Renders sample turns of the assistant, to learn from a chat template how its model writes them."""

import json
import os
import re
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from commutator.model.chat.effort import SWITCHES
from commutator.model.chat.format import ChatFormat
from commutator.protocol.errors import RequestError
from commutator.protocol.openai import ChatRequest

Call: TypeAlias = tuple[str, dict[str, Any]]

CALL_ID = "callid00"
_QUESTION, _RESULT = "samplequestion", "sampleresult"
_KEYS = {"firstkey": "string", "secondkey": "integer", "thirdkey": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "a"} for key, kind in _KEYS.items()},
    "required": [],
}
PARAMETERS["properties"]["thirdkey"]["items"] = {"type": "string"}  # type: ignore[index]
NAMES = ("firsttool", "secondtool")
_TOOLS = [{"type": "function", "function": {"name": n, "description": "a", "parameters": PARAMETERS}} for n in NAMES]
# Markers are cut only where one ends, or between words.
_WHOLE_MARKERS = re.compile(r"(?s).*[>\]\s]|")


class Setting(NamedTuple):
    """Names the circumstances in which a template may start the assistant's turn differently."""

    thinking: bool | None = None
    after_result: bool = False


class SampleTurn(NamedTuple):
    # This is what the template adds to a conversation to ask for an answer.
    prompt_end: str
    # A template may write a past turn with another start than it asks for. This part of the prompt is not in the turn.
    unmatched: str
    answer: str


def sample_turn(
    chat: ChatFormat,
    setting: Setting,
    reasoning: str = "",
    content: str = "",
    calls: tuple[Call, ...] = (),
    tools: list[dict[str, Any]] = _TOOLS,
) -> SampleTurn | None:
    """Returns None if the template refuses such a turn."""
    history = [{"role": "user", "content": _QUESTION}]
    if setting.after_result:
        history += [
            _turn("", "", ((NAMES[0], {}),)),
            {"role": "tool", "tool_call_id": f"{CALL_ID}0", "content": _RESULT},
        ]
    switches = {} if setting.thinking is None else dict.fromkeys(SWITCHES, setting.thinking)

    def render(messages: list[dict[str, Any]], *, asking: bool) -> str:
        body = {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": asking,
            "chat_template_kwargs": switches,
        }
        return chat.render(ChatRequest.parse(body)).rpartition(history[-1]["content"])[2]

    with suppress(RequestError):
        prompt, whole = render(history, asking=True), render([*history, _turn(reasoning, content, calls)], asking=False)
        shared = len(prompt) if whole.startswith(prompt) else _shared_markers(prompt, whole)
        asked_from = _shared_markers(prompt, render(history, asking=False))
        return SampleTurn(prompt[asked_from:] or prompt, prompt[shared:], whole[shared:])
    return None


def _shared_markers(first: str, second: str) -> int:
    found = _WHOLE_MARKERS.match(os.path.commonprefix([first, second]))  # noqa: RUF071
    return found.end() if found else 0


def _turn(reasoning: str, content: str, calls: tuple[Call, ...]) -> dict[str, Any]:
    written = [
        {"id": f"{CALL_ID}{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning or None, "tool_calls": written}
