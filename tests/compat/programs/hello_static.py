"""The earliest style: a static worker, or with an argument its client."""

import asyncio
import sys

from dynamo.runtime import DistributedRuntime, dynamo_worker


async def spell(request):
    for letter in request:
        yield letter


@dynamo_worker(static=True)
async def main(runtime: DistributedRuntime):
    component = runtime.namespace("examples").component("speller")
    if len(sys.argv) == 1:
        await component.create_service()
        await component.endpoint("generate").serve_endpoint(spell)
        return
    client = await component.endpoint("generate").client()
    print([item.data() async for item in await client.generate(sys.argv[1])])


asyncio.run(main())
