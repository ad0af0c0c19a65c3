"""From an OpenAI conversation to the prompt that this model was trained to see.

Templates disagree on the shape of their input, so each is tried on samples when it loads.
"""

import json
import re
from contextlib import suppress
from typing import Any

from xxhash import xxh3_64_hexdigest

from commutator.model.parsing.values import loaded
from commutator.model.template import ChatTemplate
from commutator.protocol.errors import RequestError, invalid, unsupported
from commutator.protocol.openai import ChatRequest, text_of

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_END_OF_TEXT = "\ue000end of the last message\ue000"
_INSTRUCTIONS = (
    "You can call these tools:\n{tools}\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": NAME, "arguments": {{ARGUMENTS}}}}\n</tool_call>\n'
    "Its result comes back in <tool_response> tags."
)

_SAMPLE_TEXT = "sample question"
_SAMPLE_ARGUMENTS = {"place": "sample place"}
_SAMPLE_SCHEMA = {"type": "object", "properties": {"place": {"type": "string", "description": "a"}}, "required": []}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "sample_tool", "description": "a", "parameters": _SAMPLE_SCHEMA},
}


class ChatFormat:
    def __init__(self, source: str, source_for_tools: str | None, special_tokens: dict[str, str]) -> None:
        self._template = ChatTemplate(source, special_tokens)
        self._for_tools = ChatTemplate(source_for_tools, special_tokens) if source_for_tools else self._template
        self._source = source + (source_for_tools or "")
        self._knows_developer = re.search("""["']developer["']""", source) is not None
        self._wants_parts = False
        self._wants_parts = _SAMPLE_TEXT not in self._sample(self._template, [])
        self.lists_tools = "sample_tool" in self._sample(self._for_tools, [], tools=[_SAMPLE_TOOL])
        as_object = self._sample_call(_SAMPLE_ARGUMENTS)
        as_text = self._sample_call(json.dumps(_SAMPLE_ARGUMENTS))
        self._shows_calls = self.lists_tools and "sample place" in as_object + as_text
        self._wants_argument_text = json.dumps(_SAMPLE_ARGUMENTS) in as_text and (
            "sample place" not in as_object or str(_SAMPLE_ARGUMENTS) in as_object
        )
        self.wants_short_ids = "[TOOL_CALLS]" in self._source

    def _sample(self, template: ChatTemplate, later: list[Message], **variables: Any) -> str:
        with suppress(RequestError):
            return template.render(self._shaped([{"role": "user", "content": _SAMPLE_TEXT}, *later]), variables)
        return ""

    def _sample_call(self, arguments: Any) -> str:
        call = {"id": "a" * 9, "type": "function", "function": {"name": "sample_tool", "arguments": arguments}}
        result = {"role": "tool", "content": "1", "tool_call_id": call["id"], "name": "sample_tool"}
        turns: list[Message] = [{"role": "assistant", "content": "", "tool_calls": [call]}, result]
        return self._sample(self._for_tools, turns, tools=[_SAMPLE_TOOL])

    def render(self, request: ChatRequest) -> str:
        messages = [self._message(message) for message in request.messages]
        tools = request.offered_tools
        if not self._shows_calls:
            messages = _calls_as_text(messages, "<|tool_call|>" in self._source, keep_results=self.lists_tools)
        if tools and not self.lists_tools:
            messages = _with_instructions(messages, tools)
        variables = {
            "tools": tools if tools and self.lists_tools else None,
            "add_generation_prompt": request.add_generation_prompt is not False and not request.continue_final_message,
            **self._effort(request.reasoning_effort),
            **(request.chat_template_kwargs or {}),
        }
        if request.continue_final_message:
            messages[-1]["content"] += _END_OF_TEXT
        text = (self._for_tools if tools else self._template).render(self._shaped(messages), variables)
        if request.continue_final_message and _END_OF_TEXT not in text:
            raise unsupported("continue_final_message", "this model's template drops the last message")
        return text.rpartition(_END_OF_TEXT)[0] if request.continue_final_message else text

    def _shaped(self, messages: list[Message]) -> list[Message]:
        if not self._wants_parts:
            return messages
        return [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]

    def _effort(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        variables: dict[str, Any] = {
            name: effort != "none" for name in _THINKING_SWITCHES if name in self._template.variables
        }
        if "reasoning_effort" in self._template.variables and not (variables and effort == "none"):
            variables["reasoning_effort"] = effort
        if not variables and (effort != "none" or "<think>" in self._source):
            raise unsupported("reasoning_effort", "this model's template has no setting for it. Leave it out")
        return variables

    def _message(self, given: Message) -> Message:
        role = given.get("role")
        if role not in _ROLES:
            raise invalid(f"Each message needs a `role`, one of {', '.join(_ROLES)}.", "messages")
        # Templates test whether a key is there, so one that is null must not be.
        message = {key: value for key, value in given.items() if value is not None and value != []}
        message["role"] = "system" if role == "developer" and not self._knows_developer else role
        message["content"] = text_of(given.get("content"))
        if isinstance(reasoning := message.get("reasoning_content") or message.get("reasoning"), str):
            message["reasoning_content"] = reasoning
            # gpt-oss has its own name for it, and refuses a call that comes with both that and text.
            if "message.thinking" in self._source and not (message["content"] and "tool_calls" in message):
                message["thinking"] = reasoning
        if "tool_call_id" in message:
            message["tool_call_id"] = self._id(message["tool_call_id"])
        if "tool_calls" in message:
            if not isinstance(message["tool_calls"], list):
                raise invalid("A message's `tool_calls` must be a list.", "messages")
            message["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        return message

    def _call(self, call: Any) -> dict[str, Any]:
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise invalid("Each of a message's `tool_calls` needs a `function` with a `name`.", "messages")
        arguments = function.get("arguments") or "{}"
        if self._shows_calls and self._wants_argument_text:
            arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        elif isinstance(arguments, str):
            # A call that was cut short is not JSON, and stays text.
            arguments = loaded(arguments, arguments)
        return {**call, "id": self._id(call.get("id")), "function": {**function, "arguments": arguments}}

    def _id(self, given: Any) -> Any:
        """Mistral's templates refuse any id but nine letters or digits."""
        if self.wants_short_ids and not _MISTRAL_ID.fullmatch(str(given)):
            return xxh3_64_hexdigest(str(given).encode())[:9]
        return given


def _calls_as_text(messages: list[Message], granite: bool, *, keep_results: bool) -> list[Message]:
    """For a template that would drop the calls in a history."""
    written: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool" and not keep_results
        if calls := message.pop("tool_calls", None):
            bodies = [
                json.dumps({key: call["function"][key] for key in ("name", "arguments")}, ensure_ascii=False)
                for call in calls
            ]
            tagged = "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)
            message["content"] += f"<|tool_call|>[{', '.join(bodies)}]" if granite and keep_results else tagged
        if is_result:
            # Results in a row make one turn, since templates may insist that the roles alternate.
            earlier = written.pop()["content"] + "\n" if after_result else ""
            message = {"role": "user", "content": f"{earlier}<tool_response>\n{message['content']}\n</tool_response>"}
        written.append(message)
        after_result = is_result
    return written


def _with_instructions(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """In the first message, because not every template has a system role."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    first, *others = messages
    return [{**first, "content": f"{_INSTRUCTIONS.format(tools=listed)}\n\n{first['content']}"}, *others]
