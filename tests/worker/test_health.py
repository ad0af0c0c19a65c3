import asyncio

import openai
import pytest

from commutator.protocol.engine import Capability
from commutator.protocol.errors import SetupError
from commutator.protocol.messages import TokenOutput
from commutator.worker.worker import Timeouts
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.waiting import until

QUICK = Timeouts(stuck_s=1.0)


class Selective(ScriptedEngine):
    """Plays its script for clients, and answers the worker's probe properly."""

    probes = 0

    async def generate(self, request):
        if request.id == "health-probe":
            self.probes += 1
            yield TokenOutput([1])
        else:
            async for output in super().generate(request):
                yield output


async def test_a_stuck_engine_ends_its_worker_and_the_request_moves(stack, tiny):
    stuck = ScriptedEngine(b"a", ...)
    worker = await stack.add_worker(spec_for("test", tiny), stuck, QUICK)
    answer = asyncio.create_task(stack.chat())
    await until(lambda: stuck.active)
    stuck.script = [...]
    await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"b"))
    assert (await answer).choices[0].message.content == "ab"
    with pytest.raises(SetupError, match="stuck"):
        await worker


async def test_one_silent_request_does_not_condemn_an_engine(stack, tiny):
    engine = Selective(...)
    worker = await stack.add_worker(spec_for("test", tiny), engine, QUICK)
    answer = asyncio.create_task(stack.chat())
    await until(lambda: engine.probes == 2)
    assert not worker.done()
    answer.cancel()


@pytest.mark.parametrize("kind", [ScriptedEngine, Selective])
async def test_a_run_of_failures_ends_a_worker_only_if_its_probe_fails_too(stack, tiny, kind):
    engine = kind(RuntimeError("the device is lost"))
    worker = await stack.add_worker(spec_for("test", tiny), engine)
    for _ in range(5):
        with pytest.raises(openai.InternalServerError):
            await stack.chat()
    if kind is Selective:
        await until(lambda: engine.probes)
        assert (await stack.http.get("/health")).status_code == 200
    else:
        with pytest.raises(SetupError, match="the device is lost"):
            await worker
        assert (await stack.http.get("/health")).status_code == 503


async def test_a_full_worker_refuses_at_once(stack, tiny, monkeypatch):
    monkeypatch.setattr("commutator.worker.handler._ASSUMED_MAX_REQUESTS", 1)
    monkeypatch.setattr("commutator.worker.handler.MAX_QUEUED_REQUESTS", 1)
    engine = ScriptedEngine(b"a", ...)
    await stack.add_worker(spec_for("test", tiny), engine)
    streams = [await stack.chat(stream=True) for _ in range(2)]
    with pytest.raises(openai.RateLimitError) as caught:
        await stack.chat()
    assert caught.value.response.headers["retry-after"] == "1"
    for stream in streams:
        await stream.close()


@pytest.mark.parametrize("expected", [Capability.NONE, Capability.KV_EVENTS])
async def test_only_an_engine_that_should_send_kv_events_can_lack_them(stack, tiny, monkeypatch, expected):
    monkeypatch.setattr("commutator.worker.kv_publisher._EVENTS_DUE_S", -1)
    engine = ScriptedEngine(b"a")
    engine.capabilities = expected
    worker = stack.activities[await stack.add_worker(spec_for("test", tiny), engine)]
    await stack.chat(messages=[{"role": "user", "content": "a" * 64}])
    (status,) = [status async for status in worker._status()]
    assert status.cached_blocks > 0
    assert status.lacks_kv_events == bool(expected)
