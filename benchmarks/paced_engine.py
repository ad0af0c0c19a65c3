"""An engine that makes a token every 20 ms, or `--token-s`. It runs as `out=pytok:`, or as a Dynamo worker."""

import asyncio
import sys

TOKEN_S = float(sys.argv[sys.argv.index("--token-s") + 1]) if "--token-s" in sys.argv else 0.02
# Whole words in SmolLM2's vocabulary.
WORDS = (260, 282, 284, 288)


async def generate(request):
    start, count = len(request["token_ids"]), request["stop_conditions"]["max_tokens"]
    for position in range(start, start + count):
        await asyncio.sleep(TOKEN_S)
        yield {"token_ids": [WORDS[position % len(WORDS)]]}
    yield {"token_ids": [], "finish_reason": "length"}


async def serve_dynamo(folder):
    from dynamo.llm import ModelInput, ModelType, WorkerType, register_model
    from dynamo.runtime import DistributedRuntime

    endpoint = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp").endpoint("dynamo.backend.generate")
    kinds = ModelType.Chat | ModelType.Completions
    await register_model(ModelInput.Tokens, kinds, endpoint, folder, "m", worker_type=WorkerType.Aggregated)
    await endpoint.serve_endpoint(generate)


if __name__ == "__main__":
    asyncio.run(serve_dynamo(sys.argv[1]))
