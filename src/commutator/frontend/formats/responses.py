"""OpenAI's Responses API, without stored state."""

import itertools
import time
from typing import Any, Literal

from msgspec import Struct

from commutator.frontend.formats.api import Api, Prepared
from commutator.frontend.formats.openai import error_body
from commutator.frontend.formats.reply import BlockReply, ContentBlock, typed_event
from commutator.pipeline.generation import Generation, Pipeline, TokenLogprobs, Usage
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import RequestError, unsupported
from commutator.protocol.openai import ChatRequest, Request

_STATEFUL: dict[str, tuple[Any, ...]] = {
    "previous_response_id": (),
    "conversation": (),
    "prompt": (),
    "background": (False,),
}
_LOGPROBS = "message.output_text.logprobs"
# A response repeats these, with these defaults.
_REPEATED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class _Part(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class _Item(Struct):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[_Part] | None = None


class _Text(Struct):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None


class ResponsesRequest(Request, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_logprobs: int | None = None
    include: list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    cache_salt: str | None = None

    def as_chat(self) -> ChatRequest:
        self.refuse(_STATEFUL, "this server stores no conversation, so send all of it in `input`")
        self.refuse({"truncation": ("disabled",)}, "a prompt is never cut")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages += _as_messages([_Item(content=self.input)] if isinstance(self.input, str) else self.input)
        same = ("model", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "cache_salt")
        body = {name: getattr(self, name) for name in same} | {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "logprobs": True if self.top_logprobs or _LOGPROBS in (self.include or ()) else None,
            "tools": [_nested(tool, "tools") for tool in self.tools] if self.tools else None,
            "tool_choice": _nested(choice, "tool_choice") if isinstance(choice := self.tool_choice, dict) else choice,
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "verbosity": self.text and self.text.verbosity,
        }
        if self.text and self.text.format:
            form = dict(self.text.format)
            kind = form.pop("type", None)
            body["response_format"] = {"type": kind, kind: form} if kind == "json_schema" else {"type": kind}
        return ChatRequest.parse({name: value for name, value in body.items() if value is not None})


def _nested(tool: dict[str, Any], param: str) -> dict[str, Any]:
    if tool.get("type") != "function":
        raise unsupported(param, f"only tools of the type function can be used, not {tool.get('type')!r}")
    return {
        "type": "function",
        "function": {key: value for key, value in tool.items() if key != "type" and value is not None},
    }


def _as_messages(items: list[_Item]) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are separate items here, and one message in a chat."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
        elif item.type not in ("message", "reasoning", "function_call"):
            raise unsupported("input", f"an item of the type {item.type!r} cannot be shown to this model")
        else:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or (item.type != "function_call" and last["content"]):
                messages.append(last := {"role": "assistant", "content": ""})
            if item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                last.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
            else:
                name, text = (
                    "content" if item.type == "message" else "reasoning_content",
                    _content(item.content or item.summary),
                )
                earlier = last.get(name)
                last[name] = f"{earlier}\n{text}" if earlier and isinstance(text, str) else text
    return messages


def _content(content: str | list[_Part] | None) -> Any:
    if not isinstance(content, list):
        return content or ""
    parts = list(map(_as_part, content))
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _as_part(part: _Part) -> dict[str, Any]:
    if part.type.endswith("text") or part.type == "refusal":
        return {"type": "text", "text": part.text or part.refusal}
    if part.type == "input_image" and part.image_url:
        return {"type": "image_url", "image_url": {"url": part.image_url}}
    raise unsupported("input", f"a part of the type {part.type!r} cannot be shown to this model")


class ResponsesReply(BlockReply):
    def __init__(self, context: RequestContext, request: Request) -> None:
        super().__init__()
        repeated = {name: request.body.get(name, default) for name, default in _REPEATED.items()}
        head = {
            "id": context.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "store": False,
        }
        self._head = head | repeated
        self._numbers = itertools.count()

    @property
    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self.finish_reason, "completed")

    def result(self, usage: Usage | None) -> dict[str, Any]:
        return {
            **self._head,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": usage and _usage(usage),
        }

    def opening_events(self, generation: Generation) -> bytes:
        return b"".join(self._event(name, response=self.result(None)) for name in ("created", "in_progress"))

    def opened(self, block: ContentBlock) -> bytes:
        item = {**self._item(block), "status": "in_progress", **({} if block.kind == "call" else {"content": []})}
        events = self._event("output_item.added", output_index=len(self.blocks) - 1, item=item)
        return events if block.kind == "call" else events + self._about(block, "content_part.added", part=_part(block))

    def grew(self, block: ContentBlock, text: str, logprobs: list[TokenLogprobs]) -> bytes:
        return self._about(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text, logprobs=logprobs)

    def closed(self, block: ContentBlock) -> bytes:
        if block.kind == "call":
            events = self._about(block, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            events = self._about(block, f"{_EVENT_NAMES[block.kind]}.done", text=block.text, logprobs=block.logprobs)
            events += self._about(block, "content_part.done", part=_part(block))
        return events + self._event("output_item.done", output_index=len(self.blocks) - 1, item=self._item(block))

    def closing_events(self, usage: Usage) -> bytes:
        return self._event(self._status, response=self.result(usage))

    def error_events(self, error: RequestError) -> bytes:
        details = error_body(error)["error"]
        flat = {name: details[name] for name in ("code", "message", "param")}
        # OpenAI's clients raise when they see `error`.
        events = typed_event("error", sequence_number=next(self._numbers), error=details, **flat)
        failed = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return events + self._event("failed", response=self.result(None) | failed)

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return typed_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _about(self, block: ContentBlock, kind: str, /, **fields: Any) -> bytes:
        place = {"item_id": _item_id(block), "output_index": len(self.blocks) - 1}
        return self._event(kind, **place, **({} if block.kind == "call" else {"content_index": 0}), **fields)

    def _item(self, block: ContentBlock) -> dict[str, Any]:
        cut_short = block is self.blocks[-1] and self._status == "incomplete"
        item = {"id": _item_id(block), "status": "incomplete" if cut_short else "completed"}
        if block.kind == "call":
            return {**item, "type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
        kind = (
            {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return {**item, **kind, "content": [_part(block)]}


_EVENT_NAMES = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


def _item_id(block: ContentBlock) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _part(block: ContentBlock) -> dict[str, Any]:
    part = {"type": _EVENT_NAMES[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": block.logprobs} if block.kind == "text" else part


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


async def _answer(context: RequestContext, pipeline: Pipeline, request: ResponsesRequest) -> Prepared:
    return Prepared(ResponsesReply(context, request), await pipeline.chat(context, request.as_chat()), request.stream)


_SUMMARY = "Answer a conversation, as OpenAI's Responses API does"
APIS = (Api("/v1/responses", _SUMMARY, ResponsesRequest, "chat", "resp_", _answer, error_body),)
