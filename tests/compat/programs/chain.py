"""An encoder that lends embeddings to a language model, and a client of it. The first argument picks the part."""

import asyncio
import signal
import sys

import numpy as np
from dynamo import nixl_connect as connect
from dynamo.runtime import dynamo_worker
from pydantic import BaseModel


class Job(BaseModel):
    audio_url: str | None = None
    shape: tuple[int, int] | None = None
    lent: connect.RdmaMetadata | None = None


class Encoder:
    def __init__(self, downstream):
        self.downstream = downstream
        self.connector = connect.Connector()

    async def generate(self, request):
        job = Job.model_validate_json(request)
        rows = np.full((len(job.audio_url), 4), 0.5, np.float32)
        with await self.connector.create_readable(connect.Descriptor(rows)) as readable:
            sent = Job(shape=rows.shape, lent=readable.metadata())
            stream = await self.downstream.round_robin(sent.model_dump_json())
            await readable.wait_for_completion()
            async for item in stream:
                yield item.data()


async def answer(request):
    job = Job.model_validate_json(request)
    rows = np.empty(job.shape, np.float32)
    reading = await connect.Connector().begin_read(job.lent, connect.Descriptor(rows))
    await reading.wait_for_completion()
    yield f'{{"sum": {rows.sum()}}}'
    await asyncio.sleep(1.5)
    yield '"done"'


@dynamo_worker()
async def main(runtime):
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, runtime.shutdown)
    encoder, llm = (runtime.namespace("dynamo").component(name).endpoint("generate") for name in ("encoder", "llm"))
    if sys.argv[1] == "llm":
        await llm.serve_endpoint(answer, metrics_labels=[("model", "m")])
        return
    client = await (llm if sys.argv[1] == "encoder" else encoder).client()
    await client.wait_for_instances()
    if sys.argv[1] == "encoder":
        await encoder.serve_endpoint(Encoder(client).generate)
        return
    async for item in await client.generate(Job(audio_url="a.wav").model_dump_json()):
        print(repr(item.data()), flush=True)


asyncio.run(main())
