"""GB/s of a read between two processes on this host, by each of our ways and by NIXL used directly."""

import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time

import numpy as np
from deployments import tls_variables

from commutator import Runtime
from commutator.transfer.transports import direct_copy, nixl

SIZE = 64 << 20
ROUNDS = 15


def content():
    return np.arange(SIZE // 8)


def nixl_agent_with(array):
    from nixl import nixl_agent, nixl_agent_config

    agent = nixl_agent(f"bare-{os.getpid()}", nixl_agent_config(backends=["UCX"]))
    agent.register_memory([(array.ctypes.data, SIZE, 0, "")], "DRAM")
    return agent


def own(pipe, way):
    async def offer_on_request():
        async with Runtime("memory") as runtime:
            while await asyncio.to_thread(pipe.recv):
                pipe.send(runtime.offer(source).ticket)

    source = content()
    if way == "NIXL alone":
        agent = nixl_agent_with(source)
        pipe.send((agent.get_agent_metadata(), source.ctypes.data))
        pipe.recv()
    else:
        asyncio.run(offer_on_request())


async def our_times(pipe, way, into):
    if way == "shared-memory, ring":
        direct_copy._copy_slice = lambda *_: False
        way = "shared-memory"
    if way.startswith("tcp"):
        way = "tcp"
        nixl.installed = lambda: False
    async with Runtime("memory") as runtime:
        for _ in range(ROUNDS):
            pipe.send(True)
            ticket = pipe.recv() | ({} if way == "shared-memory" else {"socket": None})
            started_s = time.perf_counter()
            assert await runtime.read(ticket, into) == way
            yield time.perf_counter() - started_s


async def nixl_times(pipe, way, into):
    """Registered and connected beforehand, which is its best case."""
    agent = nixl_agent_with(into)
    metadata, address = pipe.recv()
    remote = agent.add_remote_agent(metadata)
    here, there = (agent.get_xfer_descs([(start, SIZE, 0)], "DRAM") for start in (into.ctypes.data, address))
    for _ in range(ROUNDS):
        started_s = time.perf_counter()
        handle = agent.initialize_xfer("READ", here, there, remote)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        yield time.perf_counter() - started_s
        agent.release_xfer_handle(handle)


def read(pipe, way):
    async def times():
        return [took_s async for took_s in (nixl_times if way == "NIXL alone" else our_times)(pipe, way, into)]

    into = np.ones(SIZE // 8, np.int64)
    took_s = statistics.median(asyncio.run(times()))
    pipe.send(False)
    assert np.array_equal(into, content())
    print(f"{way:<20} {SIZE / took_s / 1e9:5.1f} GB/s", flush=True)


if __name__ == "__main__":
    os.environ |= {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp,sm", "NIXL_LOG_LEVEL": "ERROR"}
    context = multiprocessing.get_context("spawn")
    for name in (
        "shared-memory",
        "shared-memory, ring",
        "tcp",
        *(("nixl", "NIXL alone") if nixl.installed() else ()),
        "tcp, TLS",
    ):
        if name.endswith("TLS"):
            scratch = tempfile.TemporaryDirectory()
            os.environ |= tls_variables(scratch.name)
        sides = [
            context.Process(target=side, args=(end, name))
            for side, end in zip((own, read), context.Pipe(), strict=True)
        ]
        for side in sides:
            side.start()
        sides[1].join()
        sides[0].kill()
