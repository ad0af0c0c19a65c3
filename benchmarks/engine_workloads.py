"""The workloads of the throughput benchmark, and a client that times them on any OpenAI-compatible server."""

import random
import time
from dataclasses import dataclass

from light_client import post, send_together

# Ordinary tokens in every vocabulary used here.
_TOKENS = range(1000, 32000)


@dataclass(frozen=True)
class Workload:
    title: str
    streams: int
    prompt_tokens: int
    # A workload with one new token is rated by its prompt's tokens, and any other by the new ones.
    new_tokens: int
    # What precedes each prompt. It is computed before the first round, and found in the KV cache afterwards.
    context_tokens: int = 0

    @property
    def length(self):
        return self.context_tokens + self.prompt_tokens + self.new_tokens


def workloads(new_tokens):
    return {
        "one": Workload("one stream", 1, 4, new_tokens),
        "batch": Workload("16 streams", 16, 4, new_tokens),
        "prompt": Workload("900-token prompts", 1, 900, 1),
        "long": Workload("decoding at 4,000", 1, 1, new_tokens, context_tokens=4000),
    }


class Client:
    """Two clients that are called alike send the same prompts."""

    def __init__(self, port, **fields):
        self._port, self._fields = port, fields
        self._rng = random.Random(0)
        # No two prompts start alike, so a prefix cache finds nothing but the context.
        self._first_tokens = self._rng.sample(_TOKENS, len(_TOKENS))
        self._context = []
        # All that the server has computed, and so holds in its KV cache unless it has evicted some.
        self.computed_tokens = 0

    def prepare(self, workload):
        """Warms the server up, and has it compute the context."""
        self._workload = workload
        self._send([self._prompt(min(workload.prompt_tokens, 64)) for _ in range(workload.streams)], 3)
        self._context = self._prompt(workload.context_tokens) if workload.context_tokens else []
        if self._context:
            self._send([self._context + self._prompt(1)], 2)

    def tokens_per_s(self):
        """From the first request to the last byte, so that neither buffering nor a slow first token is hidden."""
        workload = self._workload
        prompts = [self._context + self._prompt(workload.prompt_tokens) for _ in range(workload.streams)]
        # The threads of the server whose turn has ended spin for a moment before they sleep.
        time.sleep(0.3)
        responses = self._send(prompts, workload.new_tokens)
        found = {response.usage("cached") for response in responses}
        assert found == {workload.context_tokens}, f"{found} tokens came from the cache, not {workload.context_tokens}."
        took_s = max(response.read_s[-1] for response in responses) - min(response.sent_s for response in responses)
        return workload.streams * (workload.new_tokens if workload.new_tokens > 1 else workload.prompt_tokens) / took_s

    def _prompt(self, length):
        return [self._first_tokens.pop(), *self._rng.choices(_TOKENS, k=length - 1)]

    def _send(self, prompts, new_tokens):
        fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, **self._fields}
        responses = send_together(self._port, [post("/v1/completions", prompt=one, **fields) for one in prompts])
        for response in responses:
            assert (response.usage("prompt"), response.usage("completion")) == (len(prompts[0]), new_tokens)
            self.computed_tokens += len(prompts[0]) - response.usage("cached") + new_tokens - 1
        return responses
