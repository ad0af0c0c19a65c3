"""Counts what a worker's requests have done."""

from collections import Counter

from commutator.telemetry.histogram import Seconds


class WorkerMetrics:
    def __init__(self) -> None:
        self.in_flight = 0
        self.outputs = 0
        self.tokens = 0
        self.transfers = 0
        self.failures_in_a_row = 0
        self.prompt_tokens: Counter[str] = Counter(computed=0, cache=0, transfer=0)
        self.outcomes: Counter[str] = Counter(ok=0, cancelled=0, refused=0, failed=0)
        self.first_token, self.between_tokens = Seconds(), Seconds()

    def count_prompt(self, length: int, cached: int, received: int) -> None:
        self.transfers += received > 0
        self.prompt_tokens.update(computed=max(0, length - cached - received), cache=cached, transfer=received)
