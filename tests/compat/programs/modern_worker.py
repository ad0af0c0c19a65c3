"""In the style of Dynamo 1.6.1, on which it runs too."""

import asyncio
import sys

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime


async def backwards(request, context):
    tokens = [token for token in reversed(request["token_ids"]) if token not in request["eos_token_ids"]]
    limit = request["stop_conditions"]["max_tokens"]
    for token in tokens[:limit]:
        if context.is_stopped():
            return
        yield {"token_ids": [token]}
    yield {"token_ids": [], "finish_reason": "length" if len(tokens) >= limit else "stop"}


async def main():
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    endpoint, config = runtime.endpoint("dynamo.backend.generate"), ModelRuntimeConfig()
    config.context_length = 512
    kinds = ModelType.Chat | ModelType.Completions
    await register_model(
        ModelInput.Tokens, kinds, endpoint, sys.argv[1], "m", worker_type=WorkerType.Aggregated, runtime_config=config
    )
    await endpoint.serve_endpoint(backwards)


asyncio.run(main())
