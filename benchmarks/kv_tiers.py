"""Time to the first token of a conversation's later turns, when its KV has left the engine's own cache.

Nine conversations take turns, one request at a time, and together they are four times as large as that cache. Each
case is set against the same deployment without tiers, and its answers must be the same.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from typing import NamedTuple

from deployments import OPENER, deployment, print_table
from prose import Prose

CONVERSATIONS, CACHE_BLOCKS, BLOCK = 9, 128, 16
FIRST_WORDS, LATER_WORDS, ANSWER_TOKENS = 780, 20, 16


class Turn(NamedTuple):
    first_token_s: float
    answer: str
    prompt_tokens: int
    cached_tokens: int
    worker: str


class Cluster:
    def __init__(self, started, model, tiers):
        self._started, self._model, self._tiers = started, model, tiers
        self.processes, self._prose = started.processes, Prose()
        self._histories = [[] for _ in range(CONVERSATIONS)]
        started.start(*started.our_frontend())

    def add_worker(self, count=1, cores=None):
        pin = ("taskset", "-c", cores) if cores is not None else ()
        worker = ("in=dyn://bench.worker.generate", "out=torch", self._model, "--model-name", "m", *self._tiers)
        engine = ("--kv-cache-blocks", CACHE_BLOCKS, "--max-sequences", 1, "--no-speculation")
        process = self._started.start(*pin, *self._started.commutator, *worker, "--", *engine)
        self._started.wait_until_listed(workers=count)
        return process

    def post(self, path, **body):
        body = {"model": "m", "temperature": 0, "stream": True, "ignore_eos": True, **body}
        url, headers = f"http://127.0.0.1:{self._started.port}/v1/{path}", {"content-type": "application/json"}
        return OPENER.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=600)

    def round(self):
        return [self._turn(history) for history in self._histories]

    def _turn(self, history):
        history.append({"role": "user", "content": self._prose.take(LATER_WORDS if history else FIRST_WORDS)})
        options = {"max_tokens": ANSWER_TOKENS, "stream_options": {"include_usage": True}}
        started_s, first_s, answer = time.perf_counter(), 0.0, ""
        with self.post("chat/completions", messages=history, **options) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if event["choices"] and (content := event["choices"][0]["delta"].get("content")):
                        first_s, answer = first_s or time.perf_counter() - started_s, answer + content
        history.append({"role": "assistant", "content": answer})
        counts = event["usage"]["prompt_tokens"], event["usage"]["prompt_tokens_details"]["cached_tokens"]
        return Turn(first_s, answer, *counts, response.headers["x-commutator-worker"])


def one_worker(cluster):
    cluster.add_worker()
    return cluster.round(), cluster.round() + cluster.round()


def after_a_restart(cluster):
    worker = cluster.add_worker()
    first = cluster.round()
    worker.terminate()
    worker.wait()
    cluster.processes.remove(worker)
    cluster.add_worker()
    return first, cluster.round()


def on_a_new_worker(cluster):
    """The worker that has the conversations is busy with a long answer. Each worker has half of the cores."""

    def read(stream):
        with suppress(OSError, HTTPException):
            while stream.readline():
                pass

    cores = [",".join(map(str, sorted(os.sched_getaffinity(0))[half::2])) for half in (0, 1)]
    cluster.add_worker(cores=cores[0])
    first = cluster.round()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(read, cluster.post("completions", prompt="Once", max_tokens=CACHE_BLOCKS * BLOCK - 8))
        cluster.add_worker(2, cores[1])
        later = cluster.round()
        for process in cluster.processes:
            process.kill()
    return first, [turn for turn in later if turn.worker != first[0].worker]


def measure(case, model, *tiers):
    with deployment() as started:
        return case(Cluster(started, model, tiers))


def median_ms(turns):
    return 1000 * statistics.median(turn.first_token_s for turn in turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model, rows = parser.parse_args().model, []
    with tempfile.TemporaryDirectory() as folder:
        for name, case, tiers in (
            ("in host memory", one_worker, ("--kv-host-gb", 0.5)),
            ("on disk, after a restart", after_a_restart, ("--kv-disk", folder, "--kv-disk-gb", 1)),
            ("only at a busy peer", on_a_new_worker, ("--kv-host-gb", 0.5)),
        ):
            (plain_first, plain), (first, later) = measure(case, model), measure(case, model, *tiers)
            same = all(
                one.answer == other.answer for one, other in zip(plain_first + plain, first + later, strict=False)
            )
            working_set = sum(turn.prompt_tokens for turn in first) / (CACHE_BLOCKS * BLOCK)
            cached = sum(turn.cached_tokens for turn in later) / sum(turn.prompt_tokens for turn in later)
            rows.append([
                name, f"{working_set:.1f}", f"{len(plain)} and {len(later)}",
                f"{median_ms(plain):.0f}", f"{median_ms(later):.0f}",
                f"{median_ms(later) / median_ms(plain):.2f}", f"{cached:.0%}",
                f"{median_ms(first) / median_ms(plain_first):.2f}", "yes" if same else "NO",
            ])  # fmt: skip
    header = "The prefix is|Working set|Turns|No tiers, ms|Tiers, ms|Ratio|Cached|First turns' ratio|Same answers"
    print_table(header.split("|"), rows)
