import asyncio

import openai
import pytest

from commutator.dispatch.dispatcher import Dispatcher
from commutator.engines.python.function import TextFunctionEngine
from commutator.frontend.formats.api import new_context
from commutator.protocol.engine import TextEngine
from commutator.protocol.errors import LOST, Fault, RequestError
from commutator.protocol.messages import TokenizeRequest, TokenOutput, unpack_tokens
from commutator.worker.worker import Timeouts
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.models import write_tiny_folder
from tests.support.stack import open_stack
from tests.support.waiting import until

AT_ONCE = Timeouts(drain_s=0)


class Fragile(ScriptedEngine):
    """Dies of any prompt that holds "poison", and answers the others."""

    def __init__(self):
        super().__init__(b"fine")
        self.poisoned = asyncio.Event()

    async def run(self, kv):
        await self.poisoned.wait()
        raise MemoryError

    async def generate(self, request):
        if b"poison" in bytes(token % 256 for token in unpack_tokens(request.prompt)):
            self.poisoned.set()
            await asyncio.Event().wait()
        yield TokenOutput(list(b"fine"))


class Talker(TextEngine):
    def __init__(self, text, hangs):
        self.text, self.hangs, self.asked = text, hangs, False

    async def generate(self, request):
        self.asked = True
        yield {"choices": [{"delta": {"content": self.text}}]}
        if self.hangs:
            await asyncio.Event().wait()


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr("commutator.dispatch.attempt.WAIT_FOR_WORKER_S", 2.0)


async def test_the_next_worker_gets_the_tokens_apart_from_the_prompt_even_if_it_comes_late(stack, tiny):
    first = ScriptedEngine(TokenOutput([*b"a\xc3"], cached_tokens=16), ...)
    second = ScriptedEngine(TokenOutput([*b"\xa9"], cached_tokens=99))
    worker = await stack.add_worker(spec_for("test", tiny), first, AT_ONCE)
    stream = await stack.chat(stream=True, max_tokens=50, stream_options={"include_usage": True})
    worker.cancel()
    await asyncio.wait([worker])
    await stack.add_worker(spec_for("test", tiny), second)
    *chunks, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "aé"
    assert (last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == (3, 16)
    (resumed,) = second.requests
    assert (resumed.prompt, resumed.stopping) == (first.requests[0].prompt, first.requests[0].stopping)
    assert list(unpack_tokens(resumed.generated)) == [*b"a\xc3"]


async def test_drains_do_not_count_against_the_limit(stack, tiny):
    worker = await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"a", ...), AT_ONCE)
    stream = await stack.chat(stream=True, max_tokens=7)
    for _ in range(6):
        engine = ScriptedEngine(b"a", ...)
        leaving, worker = worker, await stack.add_worker(spec_for("test", tiny), engine, AT_ONCE)
        leaving.cancel()
        await asyncio.wait([leaving])
        await until(lambda: engine.requests)  # noqa: B023
    assert "".join([chunk.choices[0].delta.content async for chunk in stream]) == "a" * 7


async def test_a_stream_that_gets_on_between_losses_may_have_the_last_worker(stack, tiny):
    class Mortal(Fragile):
        generate = ScriptedEngine.generate

    engines = [Mortal() for _ in range(3)]
    for engine in engines:
        engine.script = [b"a" * 40, ...]
        await stack.add_worker(spec_for("test", tiny), engine)
    text = ""
    async for chunk in await stack.chat(stream=True, max_tokens=120):
        if piece := chunk.choices[0].delta.content:
            text += piece
            for engine in engines:
                if engine.active and len(text) < 120:
                    engine.poisoned.set()
    assert text == "a" * 120


async def test_a_handlers_own_unavailable_is_no_lost_worker(stack):
    async def handler(request):
        raise RequestError(Fault.UNAVAILABLE, "my backend is away", code=LOST)
        yield

    await stack.add_worker(spec_for("test"), TextFunctionEngine(handler))
    for _ in range(6):
        with pytest.raises(openai.InternalServerError, match="my backend is away"):
            await stack.chat()


async def test_with_migration_off_the_stream_fails_visibly(tiny):
    async with open_stack(migration_limit=0) as stack:
        worker = await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"a", ...), AT_ONCE)
        stream = await stack.chat(stream=True)
        await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"b"))
        worker.cancel()
        with pytest.raises(openai.APIError, match="moved 0 times"):
            [chunk async for chunk in stream]


@pytest.mark.parametrize("change", ["template", "context length", "block size"])
async def test_a_stream_moves_to_workers_whose_tokens_mean_the_same(stack, tiny, tmp_path, change):
    first, second = ScriptedEngine(b"a", ...), ScriptedEngine(b"b")
    worker = await stack.add_worker(spec_for("test", tiny), first, AT_ONCE)
    stream = await stack.chat(stream=True)
    folder = write_tiny_folder(tmp_path, template="new") if change == "template" else tiny
    options = {"context length": {"context_length": 500}, "block size": {"block_size": 8}}.get(change, {})
    await stack.add_worker(spec_for("test", folder, **options), second)
    assert len(stack.catalog.models["m"]) == 2
    worker.cancel()
    assert "".join([chunk.choices[0].delta.content async for chunk in stream]) == "ab"
    (sent,), (resumed,) = first.requests, second.requests
    assert (resumed.prompt, list(unpack_tokens(resumed.generated))) == (sent.prompt, [*b"a"])
    room = 500 - sent.prompt_length if change == "context length" else sent.stopping.max_tokens
    assert resumed.stopping.max_tokens == room


@pytest.mark.parametrize("stream", [True, False])
async def test_a_text_engine_starts_over_only_if_the_client_has_seen_nothing(stack, stream):
    first = Talker("half", hangs=True)
    worker = await stack.add_worker(spec_for("test"), first, AT_ONCE)
    answer = asyncio.create_task(stack.chunks() if stream else stack.chat())
    await until(lambda: first.asked)
    await stack.add_worker(spec_for("test"), Talker("whole", hangs=False))
    worker.cancel()
    if stream:
        with pytest.raises(openai.APIError, match="cannot resume"):
            await answer
    else:
        assert (await answer).choices[0].message.content == "whole"


@pytest.mark.parametrize(("workers", "survivors", "retry_error"), [(3, 1, "the last one"), (7, 3, "refused for")])
async def test_a_request_that_kills_workers_spares_the_fleet_however_often_it_is_sent(
    stack, tiny, workers, survivors, retry_error
):
    for _ in range(workers):
        await stack.add_worker(spec_for("test", tiny), Fragile())
    poison = [{"role": "user", "content": "poison"}]
    with pytest.raises(openai.InternalServerError):
        await stack.chat(messages=poison)
    with pytest.raises(openai.InternalServerError, match=retry_error):
        await stack.chat(messages=poison)
    assert stack.catalog.workers_of("m") == survivors
    assert (await stack.chat()).choices[0].message.content == "fine"


@pytest.mark.parametrize("phase", ["held at the router", "waiting for a worker"])
async def test_a_client_can_leave_while_no_worker_has_its_request(stack, tiny, phase):
    spec = spec_for("sim", tiny, "--max-sequences", 1)
    worker = await stack.add_worker(spec, None, AT_ONCE)
    router = stack.router()
    running = await stack.chat(stream=True)
    if phase == "held at the router":
        held = asyncio.create_task(stack.chat())
        await until(lambda: router.queue)
        held.cancel()
        await until(lambda: not router.queue)
        await running.close()
    else:
        worker.cancel()
        await asyncio.wait([worker])
        await running.close()
        await stack.add_worker(spec)
    assert (await stack.chat(max_tokens=1)).usage.completion_tokens == 1
    await until(lambda: [load.requests for load in router.loads.values()] == [0])


async def test_tokenizing_does_not_wait_when_only_workers_with_another_tokenizer_remain(stack, tiny, tmp_path):
    worker = await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"a"))
    dispatcher = Dispatcher(stack.catalog.dispatch, stack.catalog.models["m"][0])
    await stack.add_worker(spec_for("test", write_tiny_folder(tmp_path, special=["<new>"])), ScriptedEngine(b"b"))
    worker.cancel()
    await until(lambda: stack.catalog.workers_of("m") == 1)
    with pytest.raises(RequestError, match="Send it again"):
        await dispatcher.tokenize(new_context(), TokenizeRequest("a", add_special_tokens=False))
