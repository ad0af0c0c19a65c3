"""Rewrites a conversation for the templates that would otherwise refuse it or drop part of it."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

from commutator.model.parsing.calls import deepseek_marker

Message: TypeAlias = dict[str, Any]
# A writer takes each call's name and its arguments as JSON, and returns what the model would have written.
CallWriter: TypeAlias = Callable[[list[tuple[str, str]]], str]

_SYSTEM_ROLES = ("system", "developer")


def _objects(calls: list[tuple[str, str]]) -> list[str]:
    return [f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in calls]


def _deepseek(calls: list[tuple[str, str]]) -> str:
    begin, between, end = map(deepseek_marker, ("call begin", "sep", "call end"))
    written = "".join(f"{begin}{name}{between}{arguments}{end}" for name, arguments in calls)
    return deepseek_marker("calls begin") + written + deepseek_marker("calls end")


# We can ask a model to use one of these formats.
CALL_WRITERS: dict[str | None, CallWriter] = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _objects(calls)),
    "granite": lambda calls: f"<|tool_call|>[{', '.join(_objects(calls))}]",
    "deepseek_v3": _deepseek,
    "mistral": lambda calls: f"[TOOL_CALLS][{', '.join(_objects(calls))}]",
}


def with_instructions(messages: list[Message], tools: list[dict[str, Any]], write: CallWriter) -> list[Message]:
    """Describes the tools in the first message, because not every template has a system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write([("NAME", "{ARGUMENTS}")])
    first, *others = messages
    text = f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}\n\n{first['content']}"
    return [{**first, "content": text}, *others]


def calls_as_text(messages: list[Message], write: CallWriter) -> list[Message]:
    written = []
    for message in messages:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            functions = [call["function"] for call in calls]
            message["content"] += write([(one["name"], as_json(one["arguments"])) for one in functions])
        written.append(message)
    return written


def as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def results_as_text(messages: list[Message]) -> list[Message]:
    return [
        {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def one_system_message(messages: list[Message]) -> list[Message]:
    texts = [message["content"] for message in messages if message["role"] in _SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def no_system_message(messages: list[Message]) -> list[Message]:
    return joined(
        [{**one, "role": "user"} if one["role"] in _SYSTEM_ROLES else one for one in messages], "user", "user"
    )


def joined(messages: list[Message], earlier: str, later: str) -> list[Message]:
    """Each message of the role `later` becomes part of the one before it, if that has the role `earlier`."""
    result: list[Message] = []
    for message in messages:
        if result and (result[-1]["role"], message["role"]) == (earlier, later) and "tool_calls" not in result[-1]:
            before = result.pop()
            message = {**before, **message, "role": earlier, "content": f"{before['content']}\n\n{message['content']}"}
        result.append(message)
    return result


def _take_call(calls: list[dict[str, Any]], result: Message) -> dict[str, Any]:
    return calls.pop(next((n for n, call in enumerate(calls) if call["id"] == result.get("tool_call_id")), 0))


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call goes just before its own result."""
    result: list[Message] = []
    due: list[dict[str, Any]] = []
    answered = True
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool":
            if answered and due:
                result.append({"role": "assistant", "content": "", "tool_calls": [_take_call(due, message)]})
            answered = True
        elif calls := message.get("tool_calls"):
            due, answered = list(calls), False
            message = {**message, "tool_calls": [_take_call(due, following)]}
        result.append(message)
    return result
