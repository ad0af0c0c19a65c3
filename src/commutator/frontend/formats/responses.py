"""OpenAI's Responses API. `frontend/stored/responses.py` adds stored state to it."""

import itertools
import time
from typing import Any

import msgspec

from commutator.frontend.formats.api import Api, Prepared
from commutator.frontend.formats.as_chat import without_attached_images
from commutator.frontend.formats.openai import error_body
from commutator.frontend.formats.reply import BlockReply, ContentBlock, typed_event
from commutator.frontend.formats.responses_history import STORAGE_OFF, History, Item, Reasoning, Text
from commutator.frontend.formats.responses_tools import CustomInput, Toolbox
from commutator.model.parsing.values import loaded
from commutator.pipeline.generation import Generation, Pipeline, Usage
from commutator.protocol.chunks import TokenLogprobs
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import RequestError, invalid, unsupported
from commutator.protocol.openai import ChatRequest, Request
from commutator.protocol.pieces import encode
from commutator.runtime.offload import INLINE_BYTES, hold, offload

_HOSTED: dict[str, tuple[Any, ...]] = {"conversation": (), "prompt": (), "background": (False,)}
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


class ResponsesRequest(Request, kw_only=True):
    # It may be left out beside `previous_response_id`.
    input: str | list[Item] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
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
    text: Text | None = None
    reasoning: Reasoning | None = None
    cache_salt: str | None = None

    def as_chat(self, toolbox: Toolbox, *, can_see: bool) -> ChatRequest:
        """Adds the tools that the input declares to `toolbox`, which the reply needs in order to name the calls."""
        if self.previous_response_id:
            raise unsupported("previous_response_id", f"{STORAGE_OFF}. Send the whole conversation in `input`")
        self.refuse(_HOSTED, "this server keeps no conversation objects, prompt templates or background responses")
        if self.input is None:
            raise invalid("`input` is required.", "input")
        self.refuse({"truncation": ("disabled",)}, "a prompt is never cut")
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        history = History(self.instructions, items, toolbox)
        reasoning, text = history.reasoning or self.reasoning, history.text or self.text
        same = ("model", "temperature", "top_p", "top_logprobs", "parallel_tool_calls", "cache_salt")
        body = {name: getattr(self, name) for name in same} | {
            "messages": history.messages if can_see else without_attached_images(history.messages),
            "max_tokens": self.max_output_tokens,
            "logprobs": True if self.top_logprobs or _LOGPROBS in (self.include or ()) else None,
            "reasoning_effort": reasoning and reasoning.effort,
            **toolbox.chat_options(self.tool_choice),
        }
        # `text.verbosity` is not passed on. It is only a hint, which Codex sends unasked.
        if text and text.format:
            form = dict(text.format)
            kind = form.pop("type", None)
            body["response_format"] = {"type": kind, kind: form} if kind == "json_schema" else {"type": kind}
        return ChatRequest.parse({name: value for name, value in body.items() if value is not None})


class ResponsesReply(BlockReply):
    def __init__(self, context: RequestContext, request: Request, toolbox: Toolbox) -> None:
        super().__init__()
        repeated = {name: request.body.get(name, default) for name, default in _REPEATED.items()}
        if context.size >= INLINE_BYTES:
            # Three events repeat them, so they are encoded only once.
            repeated = {name: msgspec.Raw(encode(value)) for name, value in repeated.items()}
            self.repeated_bytes = sum(map(len, repeated.values()))
        head = {
            "id": context.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": context.served_name,
            "store": False,
            "previous_response_id": None,
        }
        self.head = head | repeated
        self._numbers = itertools.count()
        self._toolbox = toolbox
        self._custom_inputs: dict[str, CustomInput] = {}

    @property
    def _status(self) -> str:
        return {None: "in_progress", "length": "incomplete"}.get(self.finish_reason, "completed")

    def result(self, usage: Usage | None) -> dict[str, Any]:
        return {
            **self.head,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": usage and usage_of(usage),
        }

    def opening_events(self, generation: Generation) -> bytes:
        return b"".join(self._event(name, response=self.result(None)) for name in ("created", "in_progress"))

    def opened(self, block: ContentBlock) -> bytes:
        if block.kind == "call" and self._toolbox.target(block.name).kind == "custom":
            self._custom_inputs[block.id] = CustomInput()
        item = {**self._item(block), "status": "in_progress", **({} if block.kind == "call" else {"content": []})}
        events = self._event("output_item.added", output_index=len(self.blocks) - 1, item=item)
        return events if block.kind == "call" else events + self._about(block, "content_part.added", part=_part(block))

    def grew(self, block: ContentBlock, text: str, logprobs: list[TokenLogprobs]) -> bytes:
        if custom := self._custom_inputs.get(block.id):
            return self._input_delta(block, custom.push(text))
        if self._is_search(block):
            return b""
        return self._about(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text, logprobs=logprobs)

    def closed(self, block: ContentBlock) -> bytes:
        if custom := self._custom_inputs.get(block.id):
            events = self._input_delta(block, custom.finish())
            events += self._about(block, "custom_tool_call_input.done", input=custom.text)
        elif self._is_search(block):
            events = b""
        elif block.kind == "call":
            name = self._toolbox.target(block.name).name
            events = self._about(block, "function_call_arguments.done", name=name, arguments=block.text)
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

    def _input_delta(self, block: ContentBlock, text: str) -> bytes:
        return self._about(block, "custom_tool_call_input.delta", delta=text) if text else b""

    def _is_search(self, block: ContentBlock) -> bool:
        """A search for tools has no events of its own, and arrives as a whole item."""
        return block.kind == "call" and self._toolbox.target(block.name).kind == "tool_search"

    def _call(self, block: ContentBlock) -> dict[str, Any]:
        if self._is_search(block):
            return {"type": "tool_search_call", "execution": "client", "arguments": loaded(block.text, {})}
        target = self._toolbox.target(block.name)
        names = {"name": target.name, **({"namespace": target.namespace} if target.namespace else {})}
        if custom := self._custom_inputs.get(block.id):
            return {"type": "custom_tool_call", **names, "input": custom.text}
        return {"type": "function_call", **names, "arguments": block.text}

    def _item(self, block: ContentBlock) -> dict[str, Any]:
        cut_short = block is self.blocks[-1] and self._status == "incomplete"
        item = {"id": _item_id(block), "status": "incomplete" if cut_short else "completed"}
        if block.kind == "call":
            return {**item, "call_id": block.id, **self._call(block)}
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


def usage_of(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


async def _answer(context: RequestContext, pipeline: Pipeline, request: ResponsesRequest) -> Prepared:
    def translate() -> tuple[ChatRequest, ResponsesReply]:
        toolbox = Toolbox(request.tools or [])
        chat = request.as_chat(toolbox, can_see=pipeline.can_see)
        context.ignored_tools, context.ignored_keywords = toolbox.ignored, toolbox.unenforced
        return chat, ResponsesReply(context, request, toolbox)

    chat, reply = await offload(context.size, translate)
    hold(context, chat)
    return Prepared(reply, await pipeline.chat(context, chat), request.stream)


_SUMMARY = "Answer a conversation, as OpenAI's Responses API does"
API = Api("/v1/responses", _SUMMARY, ResponsesRequest, "chat", "resp_", _answer, error_body)
APIS = (API,)
