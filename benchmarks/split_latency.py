"""Inter-token latency of running answers while long prompts arrive: two workers, split against unsplit."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time

import aiohttp
from deployments import deployment

LAYOUTS = {"2 workers, unsplit": ["--workers", 2], "1 decode + 1 prefill": ["--prefill-workers", 1]}


async def token_times(session, url, prompt, count):
    body = {"prompt": prompt, "max_tokens": count, "ignore_eos": True, "temperature": 0, "stream": True, "logprobs": 0}
    async with session.post(url, json=body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {") and json.loads(line[6:])["choices"]:
                yield time.perf_counter()


async def measure(url, flags):
    rng = random.Random(0)
    gaps_ms, first_tokens_s = [], []

    def prompt(length):
        return rng.choices(range(1000, 40000), k=length)

    async def answer():
        last_s = None
        async for now_s in token_times(session, url, prompt(16), 4000):
            if last_s:
                gaps_ms.append((now_s - last_s) * 1000)
            last_s = now_s

    async def long_prompt(delay_s):
        await asyncio.sleep(delay_s)
        started_s = time.perf_counter()
        async for now_s in token_times(session, url, prompt(flags.prompt_tokens), 1):
            first_tokens_s.append(now_s - started_s)

    async with aiohttp.ClientSession() as session:
        answers = [asyncio.create_task(answer()) for _ in range(flags.streams)]
        delays_s = itertools.accumulate([2.0, *[flags.interval_s] * (flags.prompts - 1)])
        await asyncio.gather(*map(long_prompt, delays_s))
        for task in answers:
            task.cancel()
    # With a fast engine the pauses are too rare to show in the p99, so the longest gap is given too.
    p99 = statistics.quantiles(gaps_ms, n=100)[98]
    gaps = f"mean {statistics.mean(gaps_ms):.0f} ms, p99 {p99:.0f} ms, longest {max(gaps_ms):,.0f} ms"
    return gaps, statistics.mean(first_tokens_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=6)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--interval-s", type=float, default=8.0)
    flags = parser.parse_args()
    for name, layout in LAYOUTS.items():
        with deployment() as started:
            started.start(*started.commutator, "in=http", flags.model, "--http-port", started.port, *layout)
            started.wait_for_line("Ready: ")
            gaps, first_s = asyncio.run(measure(f"http://127.0.0.1:{started.port}/v1/completions", flags))
        print(f"{name:<22} between tokens: {gaps}; first token {first_s:.1f} s")
