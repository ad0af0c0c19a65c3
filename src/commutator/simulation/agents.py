"""Traffic like that of coding agents: long contexts that grow by turns."""

import itertools
import math
from functools import partial
from random import Random

from commutator.simulation.trace import TRACE_BLOCK_TOKENS, TraceRequest

_DURATION_S = 1200
# An answer is given as long as the slowest one that still meets the goals.
_FIRST_TOKEN_S, _TOKEN_S = 2.0, 0.05
_SESSIONS_PER_S = 0.15
# Each of these products has a system prompt of its own, with its tools.
_PRODUCT_TOKENS = (14_000, 20_000, 9_000)
_MEAN_TURNS = 30
_MAX_CONTEXT_TOKENS = 160_000


def _around(random: Random, median: float, spread: float) -> float:
    return random.lognormvariate(math.log(median), spread)


def agent_trace(seed: int, speedup: float) -> list[TraceRequest]:
    """Each turn adds the last answer and a tool's result. Now and then the agent waits for its user instead.

    A speed-up makes for more sessions, and not for faster ones: an agent cannot ask before its last answer has ended.
    A higher one keeps the sessions of a lower one, so that a search for the capacity does not compare lucky draws.
    """
    arrivals = Random(seed)
    fresh_ids = itertools.count()
    products = [[next(fresh_ids) for _ in range(tokens // TRACE_BLOCK_TOKENS)] for tokens in _PRODUCT_TOKENS]
    requests = []
    start_s = 0.0
    while start_s < _DURATION_S:
        random = Random(arrivals.getrandbits(64))
        around = partial(_around, random)
        blocks = list(random.choice(products))
        tokens = len(blocks) * TRACE_BLOCK_TOKENS + int(around(12_000, 0.8))
        now_s = start_s
        for _ in range(1 + int(random.expovariate(1 / _MEAN_TURNS))):
            if tokens > _MAX_CONTEXT_TOKENS or now_s > _DURATION_S:
                break
            blocks += itertools.islice(fresh_ids, tokens // TRACE_BLOCK_TOKENS - len(blocks))
            answer = 1 + min(4000, int(around(150, 1.0)))
            requests.append(TraceRequest(round(now_s * 1000), tokens, answer, tuple(blocks)))
            tokens += answer + int(around(900, 1.2))
            now_s += _FIRST_TOKEN_S + answer * _TOKEN_S + (around(60, 0.8) if random.random() < 0.1 else around(4, 0.8))
        start_s += arrivals.expovariate(_SESSIONS_PER_S * speedup)
    return sorted(requests, key=lambda request: request.timestamp)
