"""Registers a model in each era's way, each on an endpoint of its own."""

import asyncio
import sys

from dynamo.llm import (
    KvEventPublisher,
    ModelInput,
    ModelRuntimeConfig,
    ModelType,
    WorkerType,
    register_llm,
    register_model,
)
from dynamo.runtime import dynamo_worker
from dynamo.runtime.logging import configure_dynamo_logging

FOLDER = sys.argv[1]


async def first_tokens(request):
    if request["sampling_options"]["seed"] == 13:
        raise ValueError("That seed is unlucky.")
    for token in request["token_ids"][:3]:
        yield {"token_ids": [token]}


async def shout(request):
    delta = {"role": "assistant", "content": request["messages"][-1]["content"].upper()}
    yield {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}]}


@dynamo_worker()
async def main(runtime):
    one, two, own, three = (runtime.namespace("dynamo").component(name).endpoint("generate") for name in "abcd")
    await register_llm(one, FOLDER, 3)
    await register_llm(ModelType.Backend, two, FOLDER, "second", context_length=200, kv_cache_block_size=8)
    await register_llm(ModelType.Chat, own, FOLDER, "own")
    await register_llm(ModelInput.Tokens, ModelType.Chat | ModelType.Completions, three, FOLDER, model_name="third")

    four, config = runtime.endpoint("dynamo.e.generate"), ModelRuntimeConfig()
    config.context_length, config.total_kv_blocks = 400, 1000
    publisher = KvEventPublisher(four, four.connection_id(), 4)
    publisher.publish_stored(list(b"abcdefghij"), [4, 4, 2], [-1, -2, -3])
    await asyncio.gather(
        *(endpoint.serve_endpoint(first_tokens) for endpoint in (one, two, three, four)),
        own.serve_endpoint(shout),
        # After serving has begun, as 1.x workers do.
        register_model(
            ModelInput.Tokens,
            ModelType.Completions,
            four,
            FOLDER,
            "fourth",
            worker_type=WorkerType.Aggregated,
            kv_cache_block_size=4,
            runtime_config=config,
        ),
    )


configure_dynamo_logging()
asyncio.run(main())
