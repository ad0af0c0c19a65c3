"""Gathers a generation's deltas into whole answers."""

from dataclasses import dataclass, field
from typing import Any

from commutator.pipeline.generation import Delta, Generation, Sink, TokenLogprobs, Usage

# Fields of a streamed tool call that arrive whole, and may be repeated.
_WHOLE_FIELDS = ("id", "type", "name")


@dataclass(slots=True)
class Answer:
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    logprobs: list[TokenLogprobs] | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    stop: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def add(self, delta: Delta) -> None:
        self.pieces.append(delta.text)
        self.finish_reason, self.stop = delta.finish_reason, delta.stop
        if delta.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs
        if delta.extra:
            _accumulate(self.extra, delta.extra)


class _Gatherer(Sink):
    def __init__(self, choices: int) -> None:
        self.answers = [Answer() for _ in range(choices)]

    def put(self, delta: Delta) -> bool:
        self.answers[delta.index].add(delta)
        return True

    def start_over(self) -> bool:
        self.answers[:] = [Answer() for _ in self.answers]
        return True


async def gather(generation: Generation) -> tuple[list[Answer], Usage]:
    gatherer = _Gatherer(generation.choices)
    return gatherer.answers, await generation.run(gatherer)


def _accumulate(whole: dict[str, Any], part: dict[str, Any]) -> None:
    """As OpenAI's clients join deltas: text is appended, and list entries with the same `index` are one entry."""
    for name, value in part.items():
        if isinstance(value, str) and isinstance(whole.get(name), str) and name not in _WHOLE_FIELDS:
            whole[name] += value
        elif isinstance(value, dict) and isinstance(whole.get(name), dict):
            _accumulate(whole[name], value)
        elif isinstance(value, list) and isinstance(whole.setdefault(name, []), list):
            for entry in value:
                _accumulate_entry(whole[name], entry)
        elif value or name not in whole:
            whole[name] = value


def _accumulate_entry(entries: list[Any], entry: Any) -> None:
    if isinstance(entry, dict) and "index" in entry:
        for earlier in entries:
            if isinstance(earlier, dict) and earlier.get("index") == entry["index"]:
                _accumulate(earlier, entry)
                return
    entries.append(entry)
