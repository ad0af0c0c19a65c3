"""Anthropic's Messages API."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from commutator.frontend.formats.api import Api, Prepared
from commutator.frontend.formats.reply import STATUS, BlockReply, ContentBlock, typed_event
from commutator.model.parsing.values import loaded
from commutator.pipeline.generation import Generation, Pipeline, TokenLogprobs, Usage
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import RequestError, invalid, unsupported
from commutator.protocol.openai import ChatRequest, Request

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"mcp_servers": ([],), "container": ()}
# Claude Code starts its system prompt with a line that changes with each request, which would defeat every cache.
_BILLING_LINE = "x-anthropic-billing-header"


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: "str | list[_Block] | dict[str, Any] | None" = None
    is_error: bool | None = None
    source: dict[str, Any] | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct):
    format: _Format | None = None


class MessagesRequest(Request, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[_Block] | None = None
    max_tokens: int | None = None
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    cache_salt: str | None = None

    def as_chat(self) -> ChatRequest:
        self.refuse(_UNSUPPORTED, "it needs Anthropic's own services")
        messages = [{"role": "system", "content": system}] if (system := _system_text(self.system)) else []
        for message in self.messages:
            messages += _as_messages(message)
        same = ("model", "max_tokens", "temperature", "top_p", "top_k", "cache_salt")
        body = {name: getattr(self, name) for name in same} | {"messages": messages, "stop": self.stop_sequences}
        if self.tools:
            body["tools"] = list(map(_as_tool, self.tools))
        if choice := self.tool_choice:
            named = {"type": "function", "function": {"name": choice.name}}
            body["tool_choice"] = {"any": "required", "tool": named}.get(choice.type, choice.type)
            body["parallel_tool_calls"] = False if choice.disable_parallel_tool_use else None
        if self.thinking:
            body["chat_template_kwargs"] = dict.fromkeys(
                ("enable_thinking", "thinking"), self.thinking.type != "disabled"
            )
        if form := self.output_format or (self.output_config and self.output_config.format):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "output", "schema": form.schema}}
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return ChatRequest.parse({name: value for name, value in body.items() if value is not None})


def _system_text(system: str | list[_Block] | None) -> str:
    if not isinstance(system, list):
        return system or ""
    return "\n".join(block.text for block in system if not block.text.startswith(_BILLING_LINE))


def _as_tool(tool: _Tool) -> dict[str, Any]:
    if tool.type not in (None, "custom"):
        raise unsupported("tools", f"{tool.type!r} is one of Anthropic's own tools. Send tools with an `input_schema`")
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema or {}}
    return {"type": "function", "function": function}


def _as_messages(message: _Message) -> list[dict[str, Any]]:
    """Each tool result becomes a message of its own."""
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, parts = [], []
    own: dict[str, Any] = {}
    for block in message.content:
        if block.type == "tool_result":
            content = _content(
                block.content if isinstance(block.content, list) else [_Block("text", _as_text(block.content))]
            )
            if block.is_error and isinstance(content, str):
                content = f"Error: {content}"
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        elif block.type == "tool_use":
            function = {"name": block.name, "arguments": json.dumps(block.input or {}, ensure_ascii=False)}
            own.setdefault("tool_calls", []).append({"id": block.id, "type": "function", "function": function})
        elif block.type == "thinking":
            own["reasoning_content"] = own.get("reasoning_content", "") + block.thinking
        elif block.type != "redacted_thinking":
            parts.append(block)
    if parts or own or not results:
        results.append({"role": message.role, "content": _content(parts), **own})
    return results


def _content(blocks: list[_Block]) -> Any:
    if all(block.type == "text" for block in blocks):
        return "\n".join(block.text for block in blocks)
    return list(map(_as_part, blocks))


def _as_part(block: _Block) -> dict[str, Any]:
    if block.type == "text":
        return {"type": "text", "text": block.text}
    if block.type != "image":
        raise unsupported("messages", f"a block of the type {block.type!r} cannot be shown to this model")
    if not (source := block.source):
        raise invalid("An `image` block needs a `source`.", "messages")
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image_url", "image_url": {"url": url}}


def error_body(error: RequestError) -> dict[str, Any]:
    # Agents look for these words, and then shorten their history.
    lead = "prompt is too long. " if error.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(STATUS[error.fault], "api_error")
    return {"type": "error", "error": {"type": kind, "message": lead + error.message}}


class MessagesReply(BlockReply):
    def __init__(self, context: RequestContext) -> None:
        super().__init__()
        self._head = {"id": context.id, "type": "message", "role": "assistant", "model": context.model}

    def result(self, usage: Usage) -> dict[str, Any]:
        content = [_as_block(block, block.text) for block in self.blocks]
        return {**self._head, "content": content, **self._ending(), "usage": _usage(usage)}

    def opening_events(self, generation: Generation) -> bytes:
        return typed_event("message_start", message=self.result(Usage(generation.prompt_tokens)))

    def opened(self, block: ContentBlock) -> bytes:
        return typed_event("content_block_start", index=len(self.blocks) - 1, content_block=_as_block(block, ""))

    def grew(self, block: ContentBlock, text: str, logprobs: list[TokenLogprobs]) -> bytes:
        kind, field = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        return typed_event("content_block_delta", index=len(self.blocks) - 1, delta={"type": kind, field: text})

    def closed(self, block: ContentBlock) -> bytes:
        return typed_event("content_block_stop", index=len(self.blocks) - 1)

    def closing_events(self, usage: Usage) -> bytes:
        return typed_event("message_delta", delta=self._ending(), usage=_usage(usage)) + typed_event("message_stop")

    def error_events(self, error: RequestError) -> bytes:
        return typed_event("error", error=error_body(error)["error"])

    def _ending(self) -> dict[str, Any]:
        called = any(block.kind == "call" for block in self.blocks)
        plain = "stop_sequence" if self.stop else "tool_use" if called else "end_turn"
        reason = self.finish_reason and _STOP_REASONS.get(self.finish_reason, plain)
        return {"stop_reason": reason, "stop_sequence": self.stop}


def _as_block(block: ContentBlock, text: str) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    arguments = loaded(text)
    return {
        "type": "tool_use",
        "id": block.id,
        "name": block.name,
        "input": arguments if isinstance(arguments, dict) else {},
    }


def _usage(usage: Usage) -> dict[str, int]:
    """Here cached tokens are counted apart from the rest of the input."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _as_text(content: Any) -> str:
    return content if isinstance(content, str) else msgspec.json.encode(content).decode() if content else ""


async def _answer(context: RequestContext, pipeline: Pipeline, request: MessagesRequest) -> Prepared:
    return Prepared(MessagesReply(context), await pipeline.chat(context, request.as_chat()), request.stream)


async def _count_tokens(context: RequestContext, pipeline: Pipeline, request: MessagesRequest) -> dict[str, Any]:
    return {"input_tokens": await pipeline.count_tokens(context, request.as_chat())}


APIS = [
    Api(path, summary, MessagesRequest, "chat", id_prefix, prepare, error_body, id_header=b"request-id")
    for path, summary, id_prefix, prepare in (
        ("/v1/messages", "Answer a conversation, as Anthropic's API does", "msg_", _answer),
        ("/v1/messages/count_tokens", "Count a conversation's tokens", "count-", _count_tokens),
    )
]
