"""An endpoint at a fixed address, with no discovery. In two terminals:

python examples/static.py serve 9000
python examples/static.py call 9000
"""

import asyncio
import sys

from commutator import Runtime

ENDPOINT = "example.counter.count"


async def count(request):
    for number in range(request["up_to"]):
        yield number + 1


async def serve(port):
    async with Runtime("memory", port=port) as runtime:
        runtime.shutdown_on_signals()
        await runtime.endpoint(ENDPOINT).serve(count, static=True)


async def call(port):
    async with Runtime("memory") as runtime:
        client = await runtime.endpoint(ENDPOINT).client(address=f"127.0.0.1:{port}")
        await client.wait_for_instances()
        print([number async for number in await client.random({"up_to": 3})])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve" | "call" as role, port]:
            asyncio.run((serve if role == "serve" else call)(int(port)))
        case _:
            sys.exit(__doc__)
