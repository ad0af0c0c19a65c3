"""Turns an embedding request's inputs into prompts. It cuts them if asked, and notices another tokenizer's ids."""

import asyncio
import logging
import time

from commutator.pipeline.preprocess import Preprocessor, check_ids, pack_ids
from commutator.pipeline.tokenizing import Tokenizing
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import RequestError, invalid
from commutator.protocol.messages import TOKEN_BYTES, pack_tokens
from commutator.protocol.openai import EmbeddingRequest
from commutator.runtime.offload import VALUE_BYTES, offload

log = logging.getLogger(__name__)

_SEND_TEXT = "Send text instead. With LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False."
_LACKS_SPECIAL_TOKENS = (
    "Token ids in `input` lack the special tokens that this model's tokenizer always adds. If another tokenizer made "
    f"them, the vectors mean nothing. {_SEND_TEXT}"
)
_WARN_EVERY_S = 60.0


class EmbeddingInputs:
    def __init__(self, preprocessor: Preprocessor, tokenizing: Tokenizing) -> None:
        self._preprocessor = preprocessor
        self._tokenizing = tokenizing
        self._next_warning_s = 0.0

    async def prompts(self, context: RequestContext, request: EmbeddingRequest) -> list[bytes]:
        limit, left = request.truncate_prompt_tokens, request.truncation_side == "left"
        if limit is not None and not 0 <= limit <= self._tokenizing.context_length:
            limit = self._tokenizing.context_length
        prompts = []
        for given in await offload(context.size, request.inputs):
            if not isinstance(given, str):
                tokens = await self._checked_ids(context, given)
            elif limit is None:
                tokens = await self._preprocessor.plain_tokens(context, given, "input")
            else:
                tokens = await self._enough_tokens(context, given, limit, left)
            if limit is not None and len(tokens) > limit * TOKEN_BYTES:
                tokens = await self._cut(context, tokens, limit, left)
            prompts.append(self._preprocessor.check_length(tokens, "input", room=0))
            await asyncio.sleep(0)
        return prompts

    async def _checked_ids(self, context: RequestContext, token_ids: list[int]) -> bytes:
        """Ids without the special tokens only get a warning, because a program may leave those out on purpose."""
        size = self._preprocessor.spec.vocab_size
        try:
            tokens = await offload(VALUE_BYTES * len(token_ids), lambda: pack_ids(check_ids(token_ids, size, "input")))
        except RequestError:
            message = f"Token ids in `input` must be between 0 and {size - 1}, so another tokenizer made these."
            raise invalid(f"{message} {_SEND_TEXT}", "input") from None
        before, after = map(pack_tokens, await self._tokenizing.added_tokens(context))
        if tokens and not (tokens.startswith(before) and tokens.endswith(after)):
            context.warning = _LACKS_SPECIAL_TOKENS
            if (now_s := time.monotonic()) >= self._next_warning_s:
                self._next_warning_s = now_s + _WARN_EVERY_S
                log.warning("A request for %s is suspect. %s", context.model, _LACKS_SPECIAL_TOKENS)
        return tokens

    async def _enough_tokens(self, context: RequestContext, text: str, limit: int, left: bool) -> bytes:
        """Tokenizes only that end of a very long text which will be kept."""
        most = self._preprocessor.max_characters
        kept = text[-most:] if left else text[:most]
        tokens = await self._preprocessor.plain_tokens(context, kept, "input", must_fit=False)
        if len(text) > most and len(tokens) <= limit * TOKEN_BYTES:
            raise invalid(
                f"An input has over {most:,} characters, and too few tokens in them to be cut. Shorten it.",
                "input",
                "context_length_exceeded",
            )
        return tokens

    async def _cut(self, context: RequestContext, tokens: bytes, limit: int, left: bool) -> bytes:
        """The special tokens stay and count towards the limit, since the model pools over them or reads one of them."""
        before, after = map(pack_tokens, await self._tokenizing.added_tokens(context))
        before, after = before * tokens.startswith(before), after * tokens.endswith(after)
        room = limit * TOKEN_BYTES - len(before + after)
        if room <= 0:
            raise invalid(
                f"`truncate_prompt_tokens` is {limit}, which leaves no room for text. Send at least "
                f"{len(before + after) // TOKEN_BYTES + 1}, or -1 for the model's context length.",
                "truncate_prompt_tokens",
            )
        text = tokens[len(before) : len(tokens) - len(after)]
        return before + (text[-room:] if left else text[:room]) + after
