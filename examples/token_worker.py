"""A worker with an engine of its own, which reports its cache to the router. In two terminals:

    python examples/token_worker.py HuggingFaceTB/SmolLM2-135M-Instruct
    echo hello | commutator run out=dyn

The engine repeats its prompt, and pretends to cache the latest blocks.
"""

import asyncio
import sys

from commutator import Runtime

CACHE_BLOCKS = 1000


async def main(model):
    async with Runtime() as runtime:
        runtime.shutdown_on_signals()
        endpoint = runtime.endpoint("example.parrot.generate")
        cache = {}

        async def generate(request):
            prompt = request["token_ids"]
            cache.update(dict.fromkeys(endpoint.kv.stored(prompt, cache_salt=request["cache_salt"])))
            evicted = list(cache)[:-CACHE_BLOCKS]
            endpoint.kv.removed(evicted)
            for block_hash in evicted:
                del cache[block_hash]
            for token_id in prompt:
                if token_id not in request["eos_token_ids"]:
                    yield {"token_ids": [token_id]}

        await endpoint.serve_model(generate, model, name="parrot")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
