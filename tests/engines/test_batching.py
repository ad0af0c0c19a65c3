"""The loop that `out=torch` and `out=sim` share, run on `sim`."""

import asyncio

import pytest

from commutator.engines.registry import load_engine
from commutator.protocol.errors import Fault, RequestError, SetupError
from commutator.worker.kv_publisher import KvPublisher
from tests.support.engines import outputs_of, request_for, spec_for, started, tokens_of
from tests.support.waiting import until

FAST = ("--speedup", 1000)


@pytest.fixture
async def engine(tiny):
    async with started(spec_for("sim", tiny, *FAST)) as engine:
        yield engine


def idle(engine):
    return engine.scheduler.pool.free == engine.scheduler.pool.size


async def test_a_resumed_request_continues_the_same_answer_under_the_same_limit(engine):
    whole = await tokens_of(engine, request_for([1, 2, 3], 20))
    assert await tokens_of(engine, request_for([1, 2, 3], 20, generated=whole[:7])) == whole[7:]
    assert await tokens_of(engine, request_for([1, 2, 3], 20, generated=whole)) == []


async def test_closing_a_stream_frees_its_blocks(engine):
    stream = engine.generate(request_for([1] * 100, 900))
    await anext(stream)
    assert not idle(engine)
    await stream.aclose()
    assert idle(engine)


async def test_a_reader_that_falls_far_behind_loses_only_its_own_stream(engine, monkeypatch):
    monkeypatch.setattr("commutator.engines.common.batching.MAX_UNREAD_OUTPUTS", 50)
    slow = engine.generate(request_for([1], 900))
    await anext(slow)
    assert len(await tokens_of(engine, request_for([2], 200))) == 200
    await until(lambda: idle(engine))
    with pytest.raises(RequestError, match="too slowly"):
        [output async for output in slow]


async def test_a_salt_keeps_caches_apart(engine):
    cached = [(await outputs_of(engine, request_for([1] * 40, 1, salt=salt)))[0].cached_tokens for salt in "aba"]
    assert cached == [0, 0, 32]


@pytest.mark.parametrize(
    "bad",
    [
        request_for([], 1),
        request_for([1] * 1024, 1),
        request_for([257], 1),
        request_for([1], 1, logit_bias={-1: 1}),
        request_for([1], 1, logprobs=1),
    ],
)
async def test_a_bad_request_is_refused_before_it_joins_a_step(engine, bad):
    with pytest.raises(RequestError) as caught:
        await outputs_of(engine, bad)
    assert caught.value.fault is Fault.INVALID_REQUEST


async def test_a_failed_step_ends_the_engine_and_tells_every_request(tiny):
    async def fail(step):
        raise MemoryError("no room")

    engine = load_engine(spec_for("sim", tiny))
    engine.runner.run = fail
    requests = [outputs_of(engine, request_for([1], 5)) for _ in range(2)]
    results = await asyncio.gather(requests[0], engine.run(KvPublisher()), requests[1], return_exceptions=True)
    assert [type(result) for result in results] == [RequestError, MemoryError, RequestError]
    assert all("no room" in str(result) for result in results)


def test_a_small_cache_shortens_the_context_unless_the_user_chose_it(tiny):
    assert load_engine(spec_for("sim", tiny, "--kv-cache-blocks", 4)).limits.context_length == 64
    with pytest.raises(SetupError, match="holds 64 tokens"):
        load_engine(spec_for("sim", tiny, "--kv-cache-blocks", 4, context_length=65))


def test_an_unknown_engine_argument_shows_the_known_ones(tiny):
    with pytest.raises(SetupError, match=r"(?s)--sped.*--speedup"):
        load_engine(spec_for("sim", tiny, "--sped", 2))
