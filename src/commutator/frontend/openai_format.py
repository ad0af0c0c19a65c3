"""OpenAI's responses, whole and as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from commutator.frontend.answers import Answer
from commutator.pipeline.generation import Delta, TokenLogprobs, Usage
from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.openai import GenerationRequest

_encode = msgspec.json.Encoder().encode
_DONE = b"data: [DONE]\n\n"

_STATUS_AND_TYPE = {
    Fault.INVALID_REQUEST: (400, "invalid_request_error"),
    Fault.NOT_FOUND: (404, "invalid_request_error"),
    Fault.SLOW_CONSUMER: (408, "invalid_request_error"),
    Fault.TOO_LARGE: (413, "invalid_request_error"),
    Fault.OVERLOADED: (429, "rate_limit_error"),
    Fault.INTERNAL: (500, "server_error"),
    Fault.UNAVAILABLE: (503, "server_error"),
}


def error_response(error: RequestError) -> tuple[int, dict[str, Any]]:
    status, kind = _STATUS_AND_TYPE[error.fault]
    code = error.code or error.fault.value
    return status, {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def error_events(error: RequestError) -> bytes:
    return _event(error_response(error)[1]) + _DONE


def _event(value: Any) -> bytes:
    return b"data: " + _encode(value) + b"\n\n"


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class Reply(ABC):
    """Writes the response to one request."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, model: str, request: GenerationRequest) -> None:
        self.id = self.ID_PREFIX + secrets.token_hex(12)
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._include_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._templates: list[bytes] = []

    def whole(self, answers: list[Answer], usage: Usage) -> dict[str, Any]:
        choices = [self._whole_choice(index, answer) for index, answer in enumerate(answers)]
        return {**self._head, "object": self.OBJECT, "choices": choices, "usage": _usage(usage)}

    def opening_events(self, choices: int) -> bytes:
        """Call before `event`."""
        # Nearly every event differs only in its text, so the rest is a template made once.
        for index in range(choices):
            before, _, after = self._full_event(Delta(index, "\0")).replace(b"%", b"%%").rpartition(_encode("\0"))
            self._templates.append(before + b"%b" + after)
        return b""

    def event(self, delta: Delta) -> bytes:
        if delta.finish_reason or delta.logprobs or delta.extra:
            return self._full_event(delta)
        return self._templates[delta.index] % _encode(delta.text)

    def closing_events(self, usage: Usage) -> bytes:
        return self._chunk([], _usage(usage)) + _DONE if self._include_usage else _DONE

    def _full_event(self, delta: Delta) -> bytes:
        return self._chunk([self._streamed_choice(delta)])

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> bytes:
        chunk = {**self._head, "object": self.CHUNK_OBJECT, "choices": choices}
        return _event({**chunk, "usage": usage} if self._include_usage else chunk)

    @abstractmethod
    def _whole_choice(self, index: int, answer: Answer) -> dict[str, Any]: ...

    @abstractmethod
    def _streamed_choice(self, delta: Delta) -> dict[str, Any]: ...


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def opening_events(self, choices: int) -> bytes:
        roles = (self._full_event(Delta(index, "", extra={"role": "assistant"})) for index in range(choices))
        return super().opening_events(choices) + b"".join(roles)

    def _whole_choice(self, index: int, answer: Answer) -> dict[str, Any]:
        content = answer.text or (None if answer.extra.get("tool_calls") else "")
        message = {"role": "assistant", "content": content, **answer.extra}
        return {"index": index, "message": message, **self._ending(answer)}

    def _streamed_choice(self, delta: Delta) -> dict[str, Any]:
        return {"index": delta.index, "delta": {"content": delta.text, **(delta.extra or {})}, **self._ending(delta)}

    @staticmethod
    def _ending(part: Answer | Delta) -> dict[str, Any]:
        return {"logprobs": {"content": part.logprobs} if part.logprobs else None, "finish_reason": part.finish_reason}


class CompletionReply(Reply):
    ID_PREFIX = "cmpl-"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, model: str, request: GenerationRequest) -> None:
        super().__init__(model, request)
        self._text_offsets: dict[int, int] = {}

    def _whole_choice(self, index: int, answer: Answer) -> dict[str, Any]:
        return self._streamed_choice(Delta(index, answer.text, answer.finish_reason, answer.logprobs))

    def _streamed_choice(self, delta: Delta) -> dict[str, Any]:
        logprobs = self._logprobs(delta.index, delta.logprobs) if delta.logprobs else None
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _logprobs(self, index: int, entries: list[TokenLogprobs]) -> dict[str, Any]:
        offsets = []
        for entry in entries:
            offsets.append(self._text_offsets.get(index, 0))
            self._text_offsets[index] = offsets[-1] + len(entry.token)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{top.token: top.logprob for top in (*entry.top_logprobs, entry)} for entry in entries],
            "text_offset": offsets,
        }
