import asyncio

import pytest
import torch
from dynamo import nixl_connect as connect
from dynamo.llm import HttpError
from dynamo.runtime import Context, DistributedRuntime, dynamo_endpoint
from pydantic import BaseModel

from commutator import RequestError, SetupError
from tests.support.waiting import until


@pytest.fixture
async def serve():
    runtime = DistributedRuntime(asyncio.get_running_loop(), "mem", "tcp")
    endpoint, serving = runtime.endpoint("a.b.c"), []

    async def serve(handler, **options):
        serving.append(asyncio.create_task(endpoint.serve_endpoint(handler, **options)))
        client = await endpoint.client()
        assert await client.wait_for_instances() == [endpoint.connection_id()]
        return client

    serve.runtime = runtime
    yield serve
    runtime.shutdown()
    await asyncio.gather(*serving)
    if runtime._holder:
        runtime._holder.cancel()
        await asyncio.wait([runtime._holder])


async def test_a_handler_is_asked_to_stop_and_gets_to_tidy_up(serve):
    tidied = []

    async def count(request, context):
        while not context.is_stopped():
            yield request
            await asyncio.sleep(0.01)
        tidied.append(await context.async_killed_or_stopped())

    context = Context()
    stream = await (await serve(count)).generate("x", annotated=False, context=context)
    assert await anext(stream) == "x"
    context.stop_generating()
    assert {output async for output in stream} <= {"x"}
    await until(lambda: tidied == [True])


async def test_a_pydantic_request_is_parsed_and_a_bad_one_is_the_callers_fault(serve):
    class Number(BaseModel):
        value: int

    class Doubler:
        @dynamo_endpoint(Number, Number)
        async def generate(self, request, context):
            if request.value < 0:
                raise HttpError(429, "Not now.")
            yield Number(value=2 * request.value)

    client = await serve(Doubler().generate)
    for request in ('{"value": 2}', {"value": 2}):
        assert [item.data() async for item in await client.random(request)] == [{"value": 4}]
    for request, fault in (({}, "invalid_request"), ({"value": -1}, "overloaded")):
        with pytest.raises(RequestError) as raised:
            await anext(await client.direct(request, client.instance_ids()[0]))
        assert raised.value.fault == fault
    with pytest.raises(SetupError, match=r"namespace\.component\.endpoint"):
        serve.runtime.endpoint("a/b")


async def test_a_shutdown_that_is_not_graceful_ends_the_calls(serve):
    async def endless(request):
        yield 1
        await asyncio.Event().wait()

    stream = await (await serve(endless, graceful_shutdown=False)).generate(None)
    await anext(stream)
    serve.runtime.shutdown()
    with pytest.raises(RequestError, match="shut down"):
        await anext(stream)


async def test_a_push_of_several_tensors():
    connector, sent = connect.Connector(), [torch.randn(5, 3).bfloat16(), torch.arange(7)]
    received = [torch.zeros_like(tensor) for tensor in sent]
    with connector.create_writable([connect.Descriptor(tensor) for tensor in received]) as writable:
        metadata = connect.RdmaMetadata.model_validate_json(writable.metadata().model_dump_json())
        with pytest.raises(ValueError, match="descriptors hold"):
            await connector.begin_write(connect.Descriptor(sent[0]), metadata)
        writing = await connector.begin_write([connect.Descriptor(tensor) for tensor in sent], metadata)
        await writing.wait_for_completion()
        await writable.wait_for_completion()
    assert all(map(torch.equal, sent, received))
    assert writable.status is connect.OperationStatus.COMPLETE
    await connect.Connector._runtime.__aexit__()
    connect.Connector._runtime = None
