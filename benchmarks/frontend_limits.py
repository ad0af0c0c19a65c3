"""The frontend at its edges: thousands of slow streams, a huge prompt among other streams, and a cold start."""

import asyncio
import compileall
import itertools
import json
import resource
import statistics
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import uvloop
from deployments import DYNAMO_PYTHON, deployment
from frontend_cpu import ENGINE, FRONTEND_CORE, GRANITE, OTHER_CORES, SMOLLM, Frontend, leave_the_frontends_core, pinned
from light_client import Connection, chat
from prose import Prose

import commutator
from commutator.model.source import ModelSource

ROUNDS = 5


@contextmanager
def paced(model, token_s, names=("m",)):
    with deployment() as side:
        frontend = Frontend([pinned(side, side.our_frontend())], side.port)
        for name in names:
            worker = [f"in=dyn://bench.{name}.generate", f"out=pytok:{ENGINE}", ModelSource.find(model).folder]
            side.start(*side.commutator, *worker, "--model-name", name, "--", "--token-s", token_s)
        side.wait_until_listed(len(names))
        yield frontend


async def slow_streams(frontend, count, prose):
    """Microseconds a token, once all have started, and the rate that each stream got."""
    connections, answers = [], []
    for _ in range(count):
        connections.append(await Connection.open(frontend.port))
        answers.append(asyncio.create_task(connections[-1].ask(chat(prose.take(12), 28))))
    await asyncio.sleep(0)
    while not all(connection.response.reads for connection in connections):
        await asyncio.sleep(0.1)
    cpu_s, started_s = frontend.cpu_s(), time.perf_counter()
    await asyncio.sleep(8)
    cpu_s, ended_s, memory = frontend.cpu_s() - cpu_s, time.perf_counter(), frontend.processes[0].memory_info().rss
    responses = await asyncio.gather(*answers)
    assert all(response.usage("completion") == 28 for response in responses)
    tokens = sum(started_s < at <= ended_s for response in responses for at in response.read_s)
    for connection in connections:
        connection.transport.close()
    rate = tokens / count / (ended_s - started_s)
    print(f"{count} streams: {cpu_s / tokens * 1e6:.1f} µs a token, {rate:.2f} tokens/s each, {memory / 1e6:.0f} MB")


async def longest_gap_ms(port, huge):
    """In a stream of another worker, while `huge` is sent, tokenized and routed."""
    stream, other = await Connection.open(port), await Connection.open(port)
    answer = asyncio.create_task(stream.ask(chat("Count.", 400)))
    await asyncio.sleep(0.1)
    length = (await other.ask(huge)).usage("prompt")
    assert not answer.done()
    times = (await answer).read_s
    for connection in (stream, other):
        connection.transport.close()
    return max(later - earlier for earlier, later in itertools.pairwise(times)) * 1e3, length


def launch_to_answer_s(commands):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}).encode()
    with deployment() as side:
        started_s = time.perf_counter()
        for command in commands(side):
            side.start("taskset", "-c", ",".join(map(str, (FRONTEND_CORE, *OTHER_CORES))), *command)
        url = f"http://127.0.0.1:{side.port}/v1/chat/completions"
        while time.perf_counter() - started_s < 60:
            with (
                suppress(OSError),
                opener.open(urllib.request.Request(url, body, {"content-type": "application/json"})),
            ):
                return time.perf_counter() - started_s
            time.sleep(0.02)
        raise TimeoutError("it never answered")


def cold_start():
    # As pip does when it installs, and so has done for Dynamo.
    compileall.compile_dir(Path(commutator.__file__).parent, quiet=1)
    folder = ModelSource.find(SMOLLM).folder
    worker = [f"out=pytok:{ENGINE}", folder, "--model-name=m"]
    layouts = {
        "ours, two commands": lambda side: [side.our_frontend(), [*side.commutator, "in=dyn://a.b.c", *worker]],
        "ours, one command": lambda side: [[*side.commutator, "in=http", "--http-port", side.port, *worker]],
        "Dynamo": lambda side: [side.dynamo_frontend(DYNAMO_PYTHON), [DYNAMO_PYTHON, ENGINE, folder]],
    }
    rounds = [[launch_to_answer_s(commands) for commands in layouts.values()] for _ in range(ROUNDS + 1)]
    for name, times in zip(layouts, zip(*rounds[1:], strict=True), strict=True):
        print(f"launch to first answer, {name}: {statistics.median(times):.2f} s")


def many_streams():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with paced(SMOLLM, 0.5) as frontend:
        for count in (500, 5000):
            uvloop.run(slow_streams(frontend, count, Prose()))


def huge_prompt():
    prose = Prose()
    with paced(GRANITE, 0.002, ("m", "other")) as frontend:
        for words in (10, 86_000):
            asked = [chat(prose.take(words), 1, "other") for _ in range(ROUNDS)]
            gaps, lengths = zip(*(uvloop.run(longest_gap_ms(frontend.port, one)) for one in asked), strict=True)
            median, worst = statistics.median(gaps), max(gaps)
            print(f"longest gap beside {min(lengths):,} prompt tokens: {median:.1f} ms, at worst {worst:.1f}")


if __name__ == "__main__":
    leave_the_frontends_core()
    for case in (many_streams, huge_prompt, cold_start):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            case()
