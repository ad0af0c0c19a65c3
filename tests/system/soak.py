"""Requests with known answers, while workers are killed, frozen and drained, etcd restarts and clients walk away.

The workers have a host tier and share a disk tier, whose files are damaged now and then. Two tenants ask for a model
and its adapters, the parts talk TLS, and the config file and the certificates are replaced as they run.

Run it with `make soak`. The seed fixes the requests and the order of the faults, though not how they interleave.
"""

import argparse
import asyncio
import itertools
import json
import re
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

import aiohttp
import httpx2
import psutil
import uvloop
from xxhash import xxh3_64_intdigest

from commutator.engines.sim import _word_ids
from commutator.model.adapter_store import AdapterStore
from commutator.model.folder import ModelFolder
from commutator.protocol.messages import pack_tokens
from commutator.protocol.tiers import SOURCES
from tests.support.adapters import write_adapter
from tests.support.certificates import OURS, issue
from tests.support.commands import Command, environment_in, free_ports, worker_metric
from tests.support.hub import write_chat_folder
from tests.support.models import write_random_model
from tests.support.servers import Etcd
from tests.support.shared_memory import left_in_shared_memory
from tests.support.waiting import wait_for

ROLES = ("decode", "decode", "decode", "prefill", "prefill")
FAULTS = ("kill", "freeze", "drain", "etcd", "disk", "config", "certificates")
TENANTS = ("search", "support")
ADAPTERS = ("a0", "a1", "a2")
# The tests' client sends this key.
ADMIN_KEY = "none"
CLIENTS = 48
# Longer than it takes to be noticed.
FROZEN_S = 4.0


class Cluster:
    def __init__(self, folder, exits):
        self._folder, self._exits, self._logs = folder, exits, itertools.count()
        self.model = write_chat_folder(folder / "model")
        self.etcd = exits.enter_context(Etcd(folder / "etcd"))
        self.status_port = free_ports(len(ROLES))
        self._tls = issue(folder / "tls", OURS)
        self._config = folder / "config.yaml"
        self._write_config(Random(0))
        # The simulated engine takes any adapter, and writes words that depend on its digest.
        base, self.seeds = write_random_model(folder / "base"), {"m": 0}
        for number, name in enumerate(ADAPTERS):
            copy = AdapterStore().add(str(write_adapter(folder / name, base, number)))
            exits.callback(copy.release)
            self.seeds[name] = xxh3_64_intdigest(copy.digest.encode()) >> 1
        self.commands = []
        self.workers = [self.start_worker(number) for number in range(len(ROLES))]
        frontend = ("in=http", "out=dyn", "--http-port", 0, "--config", self._config)
        self.frontends = [self._start(*frontend, "--split", how) for how in ("always", "auto")]
        self.settle()

    def _write_config(self, rng, newcomer="newcomer"):
        """The limits are counted, and never reached."""
        limits = {"requests_per_minute": 10**6, "tokens_per_minute": 10**9, "max_concurrent": 10 * CLIENTS}
        tenants = {name: {"keys": [name], "weight": rng.randint(1, 9), **limits} for name in (*TENANTS, newcomer)}
        self._config.write_text(json.dumps({"tenants": {**tenants, "ops": {"keys": [ADMIN_KEY], "admin": True}}}))

    def _start(self, *arguments):
        log = self._folder / f"{next(self._logs)}.log"
        self.commands.append(
            Command(["run", "--discovery", self.etcd.url, *arguments], log, environment_in(self._folder) | self._tls)
        )
        self._exits.callback(self.commands[-1].end)
        return self.commands[-1]

    def start_worker(self, number):
        flags = (
            "--model-name",
            "m",
            "--disaggregation-mode",
            ROLES[number],
            "--status-port",
            self.status_port + number,
        )
        # Those that share no disk have more to pull.
        disk = ("--kv-disk", self._folder / "kv", "--kv-disk-gb", 8) if number % 2 == 0 else ()
        engine = ("--kv-host-gb", 3, *disk, "--", "--speedup", 3, "--kv-cache-blocks", 1024, "--max-loras", 2)
        adapters = (f"--lora={name}={self._folder / name}" for name in ADAPTERS)
        return self._start(f"in=dyn://soak.{ROLES[number]}.generate", "out=sim", self.model, *flags, *adapters, *engine)

    def _get(self, frontend, path, key=ADMIN_KEY):
        url = frontend.url.removesuffix("v1") + path
        return httpx2.get(url, headers={"x-api-key": key}, trust_env=False, timeout=30)

    def metric(self, frontend, pattern, part="frontend"):
        page = self._get(frontend, "metrics").text
        return sum(map(float, re.findall(rf"^commutator_{part}_{pattern} (\S+)", page, re.MULTILINE)))

    def settle(self):
        for worker in self.workers:
            worker.ready()

        def all_are_seen():
            time.sleep(0.1)
            return all(self.metric(one, r"workers\{.*\}") == len(ROLES) and one.models() for one in self.frontends)

        wait_for(all_are_seen)

    def suffer(self, fault, rng):
        if fault == "etcd":
            self.etcd.stop(wipe=rng.random() < 0.5)
            time.sleep(1)
            self.etcd.start()
            return
        if fault == "config":
            self._config.write_text("tenants: [")
            time.sleep(rng.uniform(0, 2))
            self._write_config(rng, newcomer := f"team-{rng.randrange(10**9)}")
            for frontend in self.frontends:
                wait_for(lambda: self._get(frontend, "v1/models", newcomer).is_success)  # noqa: B023
            return
        if fault == "certificates":
            issue(self._folder / "tls", OURS)
            return
        if fault == "disk":
            for path in (self._folder / "kv").rglob("*.kv"):
                with suppress(FileNotFoundError), path.open("r+b") as file:
                    rng.choice((path.unlink, file.truncate, lambda: file.write(b"?"), *[int] * 27))()
            return
        # One of each role at once, so that a request can lose both of its workers.
        numbers = [rng.choice([n for n, role in enumerate(ROLES) if role == own]) for own in ("decode", "prefill")]
        victims = [psutil.Process(self.workers[number].process.pid) for number in numbers]
        for victim in victims:
            {"kill": victim.kill, "freeze": victim.suspend, "drain": victim.terminate}[fault]()
        if fault == "freeze":
            time.sleep(FROZEN_S)
            for victim in victims:
                victim.resume()
        else:
            for number in numbers:
                assert self.workers[number].process.wait(60) == (0 if fault == "drain" else -9)
                self.workers[number] = self.start_worker(number)
        self.settle()

    def descriptors(self):
        """Of each process, less its clients' connections and two to etcd, which gRPC merges at some times only.

        Nor do the two listeners for transfers count, which a worker opens when it is first asked for KV.
        """
        http_ports = {httpx2.URL(frontend.url).port for frontend in self.frontends}

        def count(process):
            links = process.net_connections("tcp")
            to_etcd = sum(link.raddr[1:] == (self.etcd.port,) for link in links)
            clients = sum(link.laddr.port in http_ports for link in links)
            offers = any(str(link.laddr).startswith("@commutator-") for link in process.net_connections("unix"))
            return process.num_fds() - clients - min(2, to_etcd) - 2 * offers

        return [count(psutil.Process(command.process.pid)) for command in (*self.frontends, *self.workers)]

    def memory_mb(self):
        return [round(psutil.Process(frontend.process.pid).memory_info().rss / 1e6, 1) for frontend in self.frontends]


class Traffic:
    def __init__(self, cluster, seed):
        folder = ModelFolder(cluster.model)
        self._words, self._vocabulary = _word_ids(folder), folder.vocabulary
        self._urls = [f"{frontend.url}/completions" for frontend in cluster.frontends]
        self._seed, self._adapter_seeds = seed, cluster.seeds
        self.outcomes = Counter()
        self.sent = 0

    def _expected(self, model, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            choice = xxh3_64_intdigest(pack_tokens(tokens[-32:]), len(tokens) + self._adapter_seeds[model])
            tokens.append(self._words[choice % len(self._words)])
        return [self._vocabulary[token] for token in tokens[len(prompt) :]]

    async def one(self, session):
        self.sent += 1
        rng = Random(f"{self._seed} {self.sent}")
        # A few prefixes stay in every cache, and the rest together outgrow each tier.
        prefix = [100 + rng.randrange(rng.choice((8, 100)))] * rng.choice((0, 64, 200, 800))
        prompt = prefix + rng.choices(range(100, 9000), k=rng.randint(1, 60))
        count, streams, leaves = rng.randint(1, 16), rng.random() < 0.8, rng.random() < 0.05
        model = rng.choice(ADAPTERS) if rng.random() < 0.2 else "m"
        body = {"model": model, "prompt": prompt, "max_tokens": count, "stream": streams}
        try:
            async with (
                asyncio.timeout(rng.uniform(0, 0.08) if leaves else 90),
                session.post(rng.choice(self._urls), json=body, headers={"x-api-key": rng.choice(TENANTS)}) as response,
            ):
                text = await response.text()
        except TimeoutError:
            return "walked away" if leaves else "HUNG"
        events = [json.loads(one) for one in re.findall(r"^(?:data: )?(\{.*)", text, re.MULTILINE)]
        if error := events[-1].get("error"):
            if response.status == 429:
                return "refused for overload"
            return "out of migrations" if "may be moved" in error["message"] else f"FAILED: {error['message']}"
        choices = [event["choices"][0] for event in events]
        whole = "".join(choice["text"] for choice in choices) == "".join(self._expected(model, prompt, count))
        return "right" if whole and choices[-1]["finish_reason"] == "length" else "WRONG"

    async def run(self, until):
        async def client():
            while not until():
                outcome = await self.one(session)
                self.outcomes[outcome] += 1

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def _under_faults(cluster, traffic, requests, rng):
    faults, memory, done = Counter(), [], False

    def chaos():
        nonlocal done
        try:
            while traffic.sent < requests:
                for fault in rng.sample(FAULTS, len(FAULTS)):
                    time.sleep(rng.uniform(0.5, 3))
                    cluster.suffer(fault, rng)
                    faults[fault] += 1
                memory.append((traffic.sent, *cluster.memory_mb()))
        finally:
            done = True

    await asyncio.gather(asyncio.to_thread(chaos), traffic.run(lambda: done))
    return faults, memory


def soak(folder, requests, seed):
    """Returns its figures, having checked them."""
    started_s = time.monotonic()
    with ExitStack() as exits:
        cluster = Cluster(folder, exits)
        traffic = Traffic(cluster, seed)
        uvloop.run(traffic.run(lambda: traffic.sent > 500))
        time.sleep(1)
        # The disk tier opens its journal for a moment at each poll, so a single count may be too high.
        descriptors = list(map(min, cluster.descriptors(), cluster.descriptors(), cluster.descriptors()))
        faults, memory = uvloop.run(_under_faults(cluster, traffic, requests, Random(seed)))
        # A worker that has just started has not opened all that it will.
        uvloop.run(traffic.run(lambda last=traffic.sent + 500: traffic.sent > last))
        figures = {
            "requests": traffic.sent,
            "seconds": round(time.monotonic() - started_s),
            "outcomes": dict(traffic.outcomes),
            "faults": dict(faults),
            **{
                name: sum(cluster.metric(frontend, pattern) for frontend in cluster.frontends)
                for name, pattern in (
                    ("migrations", r"migrations_total\{.*\}"),
                    ("splits", r'splits_total\{outcome="split"\}'),
                    ("failed splits", r'splits_total\{outcome="failed"\}'),
                )
            },
            "loaded tokens": {
                source: sum(
                    cluster.metric(frontend, rf'loaded_tokens_total\{{.*source="{source}".*\}}', "router")
                    for frontend in cluster.frontends
                )
                for source in SOURCES
            },
            "requests, and each frontend's MB": memory,
        }
        print(json.dumps(figures), flush=True)
        assert traffic.outcomes.keys() <= {"right", "walked away", "refused for overload", "out of migrations"}

        def left_over():
            counts = {
                (number, name): worker_metric(cluster.status_port + number, name)
                for number in range(len(ROLES))
                for name in ("requests_in_flight", "kv_used_blocks")
            }
            counts["in flight"] = sum(cluster.metric(one, r"requests_in_flight\{.*\}") for one in cluster.frontends)
            for number, (now, before) in enumerate(zip(cluster.descriptors(), descriptors, strict=True)):
                counts[number, "descriptors"] = max(0, now - before)
            return {name: count for name, count in counts.items() if count}

        # A leak shows in every look, so one clean look is proof.
        deadline_s = time.monotonic() + 45
        while left := left_over():
            assert time.monotonic() < deadline_s, left
        assert not left_in_shared_memory(psutil.Process(one.process.pid) for one in cluster.workers)
        # The simulated engine checks each block that it is given.
        assert not [one.log for one in cluster.commands if "Traceback" in one.log or "another prompt's" in one.log]
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=250_000, help="at least")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        memory = soak(Path(scratch), flags.requests, flags.seed)["requests, and each frontend's MB"]
    warm = memory[len(memory) // 3]
    assert all(last < 1.05 * first for first, last in zip(warm[1:], memory[-1][1:], strict=True)), "memory has grown"
    print("Nothing was lost, and nothing is left.")
