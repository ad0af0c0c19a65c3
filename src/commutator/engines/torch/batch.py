"""Describes what one forward pass is asked to compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Span:
    """A span is positions `start` to `end` of the sequence that `blocks` hold."""

    start: int
    end: int
    blocks: list[int]

    def slots(self, block_size: int) -> list[int]:
        """Returns where each position lies in the cache, counted in tokens."""
        return [self.blocks[at // block_size] * block_size + at % block_size for at in range(self.start, self.end)]


@dataclass(frozen=True)
class SequenceInput:
    span: Span
    token_ids: Sequence[int]
    # The logits after this many of its last tokens are wanted.
    logits: int
    # Each pair is a position and the rows that replace the embeddings there. They may reach past the span.
    embeddings: Sequence[tuple[int, Tensor]] = ()
    # The sequence is long enough for longrope's second set of frequencies.
    long: bool = False
    # If set, this is given the logits after every token, some rows at a time, with the position of the first.
    read_logits: Callable[[int, Tensor], None] | None = None


def place_embeddings(inputs: Tensor, pieces: list[SequenceInput]) -> None:
    row = 0
    for piece in pieces:
        span = piece.span
        for offset, embeddings in piece.embeddings:
            first, last = max(offset, span.start), min(offset + len(embeddings), span.end)
            if first < last:
                shift = row - span.start
                inputs[first + shift : last + shift] = embeddings[first - offset : last - offset]
        row += span.end - span.start
