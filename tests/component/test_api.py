import asyncio
import dataclasses
from contextlib import AsyncExitStack

import pytest

from commutator import Fault, RequestError, Runtime, SetupError
from commutator.cluster.cluster import Cluster
from commutator.router.policies import RouterMode
from tests.support.servers import free_port
from tests.support.waiting import running, until

NAME = "n.c.e"


@pytest.fixture
async def join(tmp_path):
    async with AsyncExitStack() as exits:

        async def join(**options):
            return await exits.enter_async_context(Runtime(f"file:{tmp_path}", **options))

        yield join


async def client_of(join, count=1, **options):
    client = await (await join(**options)).endpoint(NAME).client()
    await client.wait_for_instances(count)
    return client


async def items(call):
    return [item async for item in await call]


def answering(value):
    async def handler(request):
        yield value

    return handler


async def test_round_robin_random_and_direct(join):
    serving = [asyncio.create_task((await join()).endpoint(NAME).serve(answering(name))) for name in "ab"]
    client = await client_of(join, 2)
    turns = [(await items(client.round_robin(None)))[0] for _ in range(4)]
    assert turns in (list("abab"), list("baba"))
    assert {(await items(client.random(None)))[0] for _ in range(40)} == {"a", "b"}
    assert [await items(client.direct(None, instance)) for instance in client.instance_ids()] == [
        [t] for t in turns[:2]
    ]
    with pytest.raises(RequestError, match="no instance 5"):
        await client.direct(None, 5)
    assert not any(task.done() for task in serving)


async def test_requests_are_checked_and_a_value_error_is_the_callers_fault(join):
    @dataclasses.dataclass
    class Request:
        number: int

    async def handler(request):
        if request.number < 0:
            raise ValueError("negative")
        yield Request(request.number + 1)

    async with running((await join()).endpoint(NAME).serve(handler, request_type=Request)):
        client = await client_of(join)
        assert await items(client.random(Request(1))) == [{"number": 2}]
        for bad, message in (({"number": "1"}, r"\$\.number"), ({"number": -1}, "negative")):
            with pytest.raises(RequestError, match=message) as caught:
                await items(client.random(bad))
            assert caught.value.fault is Fault.INVALID_REQUEST


@pytest.mark.parametrize("how", ["close", "drop"])
async def test_a_call_is_sent_when_awaited_and_cancelled_when_let_go(join, how):
    events = []

    async def handler(request):
        try:
            events.append("started")
            yield await asyncio.Event().wait()
        finally:
            events.append("ended")

    async with running((await join()).endpoint(NAME).serve(handler)):
        stream = await (await client_of(join)).random(None)
        await until(lambda: events == ["started"])
        if how == "close":
            await stream.aclose()
        else:
            del stream
        await until(lambda: events == ["started", "ended"])


async def test_shutdown_finishes_calls_in_flight_and_later_ones_go_elsewhere(join):
    release = asyncio.Event()

    async def slow(request):
        yield "begun"
        await release.wait()
        yield "finished"

    leaving = await join()
    serving = asyncio.create_task(leaving.endpoint(NAME).serve(slow))
    client = await client_of(join)
    stream = await client.random(None)
    assert await anext(stream) == "begun"
    async with running((await join()).endpoint(NAME).serve(answering("other"))):
        await client.wait_for_instances(2)
        leaving.shutdown()
        # Sent as it starts to leave, before the client can know.
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        late = [asyncio.create_task(items(client.round_robin(None))) for _ in range(4)]
        await until(lambda: len(client.instance_ids()) == 1)
        assert not serving.done()
        release.set()
        assert [item async for item in stream] == ["finished"]
        assert all(answer[-1] in ("other", "finished") for answer in await asyncio.gather(*late))
        await serving


async def test_a_static_endpoint_needs_no_discovery_and_has_one_instance():
    port = free_port()
    async with Runtime("memory", port=port) as server, Runtime("memory") as caller:
        client = await caller.endpoint(NAME).client(address=f"127.0.0.1:{port}")
        async with running(server.endpoint(NAME).serve(answering("static"), static=True)):
            await client.wait_for_instances()
            assert await items(client.round_robin(None)) == ["static"]
            with pytest.raises(SetupError, match="only one instance"):
                await server.endpoint(NAME).serve(answering("second"), static=True)
        with pytest.raises(SetupError, match="HOST:PORT"):
            await caller.endpoint(NAME).client(address="no port")


async def test_mistakes_are_refused_at_once(join):
    async def returns(request):
        return request

    with pytest.raises(SetupError, match="yields"):
        await (await join()).endpoint(NAME).serve(returns)
    with pytest.raises(SetupError, match="65535"):
        Runtime(port=99999)


async def test_a_routable_address_needs_a_secret(join):
    with pytest.raises(SetupError, match="COMMUTATOR_SECRET"):
        await (await join(host="0.0.0.0")).endpoint(NAME).serve(answering(1))


async def test_a_registered_model_and_its_kv_events_reach_a_frontend(join, tiny):
    endpoint = (await join()).endpoint(NAME)
    cluster = Cluster((await join())._membership.runtime, None, RouterMode.KV)
    async with (
        running(cluster.run()),
        running(endpoint.serve_model(answering({}), tiny.folder, context_length=99, kv_cache_block_size=4)),
        running((await join()).endpoint(NAME).serve_model(answering({}), "words", takes="text")),
    ):
        await until(lambda: cluster.count("tiny") == cluster.count("words") == 1)
        (pool,) = cluster.pools_of("tiny")
        assert (pool.card.tokens.context_length, pool.card.tokens.block_size) == (99, 4)
        index = pool.router.index
        hashes = endpoint.kv.stored(range(14))
        await until(lambda: list(index.overlaps(hashes).values()) == [3])
        endpoint.kv.removed(hashes[1:])
        await until(lambda: list(index.overlaps(hashes).values()) == [1])
        endpoint.kv.cleared()
        await until(lambda: len(index) == 0)
