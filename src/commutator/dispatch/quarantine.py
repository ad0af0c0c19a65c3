"""Remembers requests whose workers died. It goes by content, since a client that retries gets a new request id."""

import time

from xxhash import xxh3_64_intdigest

from commutator.dispatch.job import Job

QUARANTINE_S = 300.0
_MAX_REMEMBERED = 4096


class Quarantine:
    def __init__(self) -> None:
        # Each digest maps to a number of losses, and the time at which they are forgotten.
        self._losses: dict[int, tuple[int, float]] = {}

    def losses_of(self, job: Job) -> int:
        losses, expires_s = self._losses.get(_digest(job), (0, 0.0)) if self._losses else (0, 0.0)
        return losses if losses and expires_s > time.monotonic() else 0

    def record(self, job: Job, losses: int) -> None:
        self._losses[_digest(job)] = (losses, time.monotonic() + QUARANTINE_S)
        if len(self._losses) > _MAX_REMEMBERED:
            del self._losses[next(iter(self._losses))]


def _digest(job: Job) -> int:
    return xxh3_64_intdigest(job.context.model.encode() + job.content())
