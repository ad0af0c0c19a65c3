"""Sinks that rewrite one choice's deltas on their way to the client's."""

import secrets
from collections.abc import Callable
from typing import Any

from commutator.model.parsing.output import Kind
from commutator.model.parsing.parser import Parser
from commutator.pipeline.generation import Delta, Sink


class _Relay(Sink):
    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    async def drain(self) -> None:
        await self._sink.drain()

    def start_over(self) -> bool:
        return False


class Echoing(_Relay):
    """Puts the prompt before the answer, but not before the engine has accepted the request."""

    def __init__(self, sink: Sink, prompt: str) -> None:
        super().__init__(sink)
        self._prompt = prompt

    def put(self, delta: Delta) -> bool:
        delta.text, self._prompt = self._prompt + delta.text, ""
        return self._sink.put(delta)


class Parsing(_Relay):
    """Moves reasoning and tool calls out of the text."""

    def __init__(self, sink: Sink, parser: Parser, *, several_calls: bool) -> None:
        super().__init__(sink)
        self._parser = parser
        self._several_calls = several_calls
        self._calls = 0
        # Of the choice so far.
        self.count_tokens: Callable[[], int] = int
        self.reasoning_tokens = 0

    def put(self, delta: Delta) -> bool:
        deltas: list[Delta] = []
        previous = None
        for kind, text in self._parser.push(delta.text, last=delta.finish_reason is not None):
            self._calls += kind is Kind.CALL
            if kind is Kind.REASONING:
                self.reasoning_tokens = self.count_tokens()
            if not text or (self._calls > 1 and not self._several_calls):
                continue
            if kind is previous and kind is not Kind.CALL:
                _extend(deltas[-1], text)
            else:
                deltas.append(
                    Delta(delta.index, text) if kind is Kind.CONTENT else self._extra(delta.index, kind, text)
                )
            previous = kind
        if delta.finish_reason or delta.logprobs:
            last = deltas.pop() if deltas else Delta(delta.index, "")
            reason = "tool_calls" if self._calls and delta.finish_reason == "stop" else delta.finish_reason
            deltas.append(Delta(delta.index, last.text, reason, delta.logprobs, last.extra, delta.stop))
        return all([self._sink.put(one) for one in deltas])  # noqa: C419

    def _extra(self, index: int, kind: Kind, text: str) -> Delta:
        if kind is Kind.REASONING:
            return Delta(index, "", extra={"reasoning_content": text})
        call: dict[str, Any] = {"index": self._calls - 1, "function": {"arguments": text}}
        if kind is Kind.CALL:
            function = {"name": text, "arguments": ""}
            call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return Delta(index, "", extra={"tool_calls": [call]})


def _extend(delta: Delta, text: str) -> None:
    if delta.extra is None:
        delta.text += text
    elif "tool_calls" in delta.extra:
        delta.extra["tool_calls"][0]["function"]["arguments"] += text
    else:
        delta.extra["reasoning_content"] += text
