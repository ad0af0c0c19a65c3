"""Tokenizes for frontends, when a model's tokenizer is Python code that they will not run."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from commutator.engines.spec import EngineSpec
from commutator.model.text.conversion import load_tokenizer
from commutator.protocol.errors import invalid
from commutator.protocol.messages import TokenizeRequest, pack_tokens


async def tokenizing_with_code(spec: EngineSpec) -> Callable[[TokenizeRequest], AsyncGenerator[bytes, None]]:
    # There is one thread, since such code is rarely written for more.
    run = partial(asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1, thread_name_prefix="tokenizer"))
    tokenizer = await run(load_tokenizer, spec.folder.path, spec.trust_remote_code)

    async def tokenize(request: TokenizeRequest) -> AsyncGenerator[bytes, None]:
        try:
            token_ids = await run(lambda: tokenizer(request.text, add_special_tokens=request.add_special_tokens))
        except ValueError as error:
            raise invalid(f"The model's tokenizer refused this text: {error}") from error
        yield pack_tokens(token_ids["input_ids"])

    return tokenize
