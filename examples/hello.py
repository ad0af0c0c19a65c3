"""A component and its caller. In two terminals:

python examples/hello.py serve
python examples/hello.py call Ada
"""

import asyncio
import sys

from commutator import Runtime

ENDPOINT = "example.greeter.greet"


async def greet(name):
    if not name:
        raise ValueError("give a name")
    for word in ("Hello,", f"{name}!"):
        yield word


async def serve():
    async with Runtime() as runtime:
        runtime.shutdown_on_signals()
        await runtime.endpoint(ENDPOINT).serve(greet, request_type=str)


async def call(name):
    async with Runtime() as runtime:
        client = await runtime.endpoint(ENDPOINT).client()
        await client.wait_for_instances()
        async for word in await client.round_robin(name):
            print(word)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve"]:
            asyncio.run(serve())
        case ["call", name]:
            asyncio.run(call(name))
        case _:
            sys.exit(__doc__)
