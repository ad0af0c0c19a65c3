"""`out=echo_core` and `out=echo_full` answer with the prompt, for testing everything around an engine."""

import asyncio
import re
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from commutator.engines.spec import EngineArguments, EngineSpec
from commutator.protocol.engine import TextEngine, TokenEngine
from commutator.protocol.errors import unsupported
from commutator.protocol.messages import TextRequest, TokenOutput, TokenRequest, unpack_tokens
from commutator.protocol.openai import ChatRequest, text_of

_NO_PROBABILITIES = "an echo engine has no model to give probabilities"


def _delay_s(spec: EngineSpec) -> float:
    parser = EngineArguments(spec)
    parser.add_argument("--delay-ms", type=float, metavar="MS", default=10.0)
    return float(parser.parse_args(spec.arguments).delay_ms) / 1000


class TokenEcho(TokenEngine):
    """Streams the templated prompt's tokens back."""

    def __init__(self, spec: EngineSpec) -> None:
        self._delay_s = _delay_s(spec)

    async def generate(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        if request.logprobs is not None:
            raise unsupported("logprobs", _NO_PROBABILITIES)
        if request.json_schema:
            raise unsupported("response_format", "an echo engine can only echo")
        # A template closes each turn with an end token, which would cut the echo short.
        ending_ids = request.stopping.ending_ids()
        echo = [token for token in unpack_tokens(request.prompt) if token not in ending_ids]
        limit = request.stopping.max_tokens
        for token in echo[len(unpack_tokens(request.generated)) : limit]:
            await asyncio.sleep(self._delay_s)
            yield TokenOutput([token])
        yield TokenOutput([], "length" if len(echo) >= limit else "stop")


class TextEcho(TextEngine):
    """Streams the last message back. It has no tokenizer, so a word counts as a token."""

    tasks = ("chat",)

    def __init__(self, spec: EngineSpec) -> None:
        self._delay_s = _delay_s(spec)

    async def generate(self, request: TextRequest) -> AsyncGenerator[dict[str, Any], None]:
        chat = ChatRequest.parse(msgspec.json.decode(request.body))
        if chat.logprobs:
            raise unsupported("logprobs", _NO_PROBABILITIES)
        words = re.findall(r"\s*\S+|\s+", text_of(chat.messages[-1].get("content")))
        echo = words[: chat.token_limit]
        indexes = range(chat.n or 1)
        for word in echo:
            await asyncio.sleep(self._delay_s)
            yield {"choices": [{"index": index, "delta": {"content": word}} for index in indexes]}
        reason = "length" if len(echo) < len(words) else "stop"
        yield {
            "choices": [{"index": index, "delta": {}, "finish_reason": reason} for index in indexes],
            "usage": {"prompt_tokens": len(words), "completion_tokens": len(echo) * len(indexes)},
        }
