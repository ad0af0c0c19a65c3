"""The longest gap between two tokens that any client sees when one of two workers is killed or frozen.

Both systems run the same engine, which makes a token every 20 ms. Ours has no flags; Dynamo has migration switched on.
"""

import argparse
import asyncio
import itertools
import re
import signal
import statistics
import time
from contextlib import closing, suppress
from pathlib import Path

import uvloop
from deployments import deployment, raw_request

from commutator.model.source import ModelSource

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINE = Path(__file__).with_name("paced_engine.py")
TOKENS = 150
FAULT_AFTER_S = 1.0
GIVE_UP_S = 30
FAULTS = {"none": None, "killed": signal.SIGKILL, "frozen": signal.SIGSTOP}


def start_commutator(side, folder, options):
    side.start(*side.our_frontend())
    return [*side.commutator, "in=dyn://bench.paced.generate", f"out=pytok:{ENGINE}", folder, "--model-name", "m"]


def start_dynamo(side, folder, options):
    side.start(*side.dynamo_frontend(options.dynamo_python), "--migration-limit", 3)
    return [options.dynamo_python, ENGINE, folder]


async def stream(port):
    """The text, and when each piece of it arrived."""
    body = {"model": "m", "prompt": "Once upon a time", "max_tokens": TOKENS, "stream": True}
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    text, times = b"", []
    with closing(writer), suppress(TimeoutError):
        writer.write(raw_request("/v1/completions", body))
        async with asyncio.timeout(GIVE_UP_S):
            async for line in reader:
                if piece := re.search(rb'"text":"([^"]+)"', line):
                    text += piece[1]
                    times.append(time.perf_counter())
    return text, times


async def measure(port, victim, fault, streams):
    """The longest gap in ms among the streams that came out right, and how many did not."""
    expected, _ = await stream(port)
    assert len(expected.split()) == TOKENS, expected
    if fault:
        asyncio.get_running_loop().call_later(FAULT_AFTER_S, victim.send_signal, fault)
    results = await asyncio.gather(*(stream(port) for _ in range(streams)))
    right = [times for text, times in results if text == expected]
    gaps = (later - earlier for times in right for earlier, later in itertools.pairwise(times))
    return max(gaps, default=0) * 1000, streams - len(right)


def main(options):
    folder = ModelSource.find(MODEL).folder
    systems = {"commutator": start_commutator} | ({"dynamo": start_dynamo} if options.dynamo_python else {})
    for fault, number in FAULTS.items():
        results = {name: [] for name in systems}
        for _, (name, start) in itertools.product(range(options.rounds), systems.items()):
            with deployment() as side:
                worker = start(side, folder, options)
                victim, _ = side.start(*worker), side.start(*worker)
                side.wait_until_listed()
                results[name].append(uvloop.run(measure(side.port, victim, number, options.streams)))
        for name, rounds in results.items():
            gaps, lost = zip(*rounds, strict=True)
            print(
                f"{fault:6} {name:10} longest gap: median {statistics.median(gaps):4.0f} ms, "
                f"worst {max(gaps):4.0f} ms; {sum(lost)} of {options.streams * options.rounds} streams were lost",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dynamo-python", help="the Python of an environment that has Dynamo")
    parser.add_argument("--streams", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    main(parser.parse_args())
