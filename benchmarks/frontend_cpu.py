"""Frontend CPU per streamed token, against NVIDIA Dynamo's. Linux only.

Each frontend has one core to itself, routes by KV cache, and fronts two simulated workers with the same timing
formula. The workers and this client share the other cores. Both stay up and take the load in turns, so that
a machine whose speed drifts treats them alike.
"""

import argparse
import asyncio
import os
import random
import re
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import uvloop
from deployments import deployment, raw_request

from commutator.model.source import ModelSource

WORKERS = 2
BLOCK_SIZE = 16
BLOCKS = 16384
FRONTEND_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()


def commutator_commands(side, folder, options):
    flags = f"--model-name m --workers {WORKERS} --kv-cache-block-size {BLOCK_SIZE} -- --kv-cache-blocks {BLOCKS}"
    workers = [*side.commutator, "in=dyn://bench.sim.generate", "out=sim", folder, *flags.split()]
    return side.our_frontend(), [*workers, "--speedup", options.speedup]


def dynamo_commands(side, folder, options):
    workers = (
        f"-m dynamo.mocker --model-name m --num-workers {WORKERS} --block-size {BLOCK_SIZE} "
        f"--num-gpu-blocks-override {BLOCKS} --speedup-ratio {options.speedup} --model-path"
    )
    frontend = [*side.dynamo_frontend(options.dynamo_python), "--router-mode", "kv", "--tokenizer", "fastokens"]
    return frontend, [options.dynamo_python, *workers.split(), folder]


@contextmanager
def pinned(commands, folder, options):
    """Yields the frontend's process and port."""
    with deployment() as side:
        frontend, workers = commands(side, folder, options)
        process = side.start("taskset", "-c", FRONTEND_CORE, *frontend)
        side.start(*workers)
        side.wait_until_listed()
        yield psutil.Process(process.pid), side.port


class Stream(asyncio.Protocol):
    """Keeps what arrives and parses it afterwards, so that the client is never what holds the frontend back."""

    def __init__(self, body):
        self.request = raw_request("/v1/chat/completions", body)
        self.reads = []
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        transport.write(self.request)

    def data_received(self, data):
        self.reads.append(data)

    def connection_lost(self, error):
        self.done.set_result(b"".join(self.reads))


async def load(port, streams, tokens, rng):
    """Returns how many events and how many reads there were."""

    async def one():
        body = {
            "model": "m",
            "messages": [{"role": "user", "content": " ".join(rng.choices(WORDS, k=30))}],
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        _, stream = await asyncio.get_running_loop().create_connection(lambda: Stream(body), "127.0.0.1", port)
        response = await stream.done
        assert re.findall(rb'"completion_tokens":(\d+)', response)[-1:] == [b"%d" % tokens], response[-500:]
        return response.count(b"data: {"), len(stream.reads)

    async with asyncio.timeout(600):
        results = await asyncio.gather(*(one() for _ in range(streams)))
    return [sum(column) for column in zip(*results, strict=True)]


def measure(frontend, port, options, seed):
    cpu_before, started = sum(frontend.cpu_times()[:2]), time.perf_counter()
    events, reads = uvloop.run(load(port, options.streams, options.tokens, random.Random(seed)))
    cpu_s, wall_s = sum(frontend.cpu_times()[:2]) - cpu_before, time.perf_counter() - started
    tokens = options.streams * options.tokens
    cost_us = cpu_s / tokens * 1e6
    return cost_us, (
        f"{cost_us:5.1f} µs/token, {tokens / wall_s:5.0f} tokens/s, {events / tokens:.2f} events and "
        f"{reads / tokens:.2f} reads a token, {frontend.memory_info().rss >> 20} MiB"
    )


def main(options):
    if not OTHER_CORES:
        sys.exit("This benchmark needs at least two cores.")
    os.sched_setaffinity(0, OTHER_CORES)
    folder = ModelSource.find(options.model).folder
    with (
        pinned(commutator_commands, folder, options) as our_side,
        pinned(dynamo_commands, folder, options) as their_side,
    ):
        costs = {"commutator": [], "dynamo": []}
        for number in range(options.rounds + 1):
            for name, side in zip(costs, (our_side, their_side), strict=True):
                cost_us, summary = measure(*side, options, number)
                if number > 0:  # The first round warms both up.
                    costs[name].append(cost_us)
                    print(f"round {number}: {name:10} {summary}", flush=True)
    ours, theirs = (statistics.median(values) for values in costs.values())
    ratios = [one / other for one, other in zip(*costs.values(), strict=True)]
    print(f"medians: commutator {ours:.1f}, Dynamo {theirs:.1f} µs/token")
    print(f"ratio: {ours / theirs:.2f}, by round {min(ratios):.2f} to {max(ratios):.2f} (the target is at most 0.5)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamo-python", required=True, help="the Python of an environment that has Dynamo")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=600, help="in each stream")
    parser.add_argument("--speedup", type=float, default=0.5, help="of the workers; keep it low so no writes merge")
    parser.add_argument("--rounds", type=int, default=5)
    main(parser.parse_args())
