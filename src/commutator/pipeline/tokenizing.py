"""Converts between text and token ids for clients that want the ids themselves."""

from commutator.pipeline.preprocess import Preprocessor, check_ids
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import invalid
from commutator.protocol.messages import TOKEN_BYTES, pack_tokens
from commutator.protocol.openai import ChatRequest
from commutator.protocol.pieces import listed
from commutator.runtime.offload import VALUE_BYTES, hold, offload

# A client may count a text that is too long for the model. This bounds the memory that the tokenizer takes for it.
MAX_CHARACTERS = 2_000_000
# The tokenizer holds the GIL while it hands their text over.
MAX_TOKENS = 1_000_000


class Tokenizing:
    def __init__(self, preprocessor: Preprocessor) -> None:
        self._preprocessor = preprocessor
        self._vocabulary = preprocessor.vocabulary
        self._added: tuple[list[int], list[int]] | None = None
        self.context_length = preprocessor.spec.context_length

    async def encode(self, context: RequestContext, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > (most := max(MAX_CHARACTERS, self._preprocessor.max_characters)):
            raise invalid(f"`prompt` may have at most {most:,} characters. Send it in parts.", "prompt")
        tokens = await self._preprocessor.encode(
            context, text, add_special_tokens=add_special_tokens, salt=context.salt
        )
        return await _listed(context, tokens)

    async def encode_chat(self, context: RequestContext, chat: ChatRequest, *, add_special_tokens: bool) -> list[int]:
        if self._preprocessor.conversations is None:
            raise invalid("This model has no chat template to render `messages` with. Send a `prompt`.", "messages")
        _, prompt = await self._preprocessor.chat_prompt(context, chat, must_fit=False)
        before, after = await self.added_tokens(context) if add_special_tokens else ([], [])
        return await _listed(context, pack_tokens(before) + prompt.tokens + pack_tokens(after))

    async def added_tokens(self, context: RequestContext) -> tuple[list[int], list[int]]:
        """Returns the special tokens that the tokenizer puts before every text, and those that it puts after."""
        if self._added is None:
            bare = await self.encode(context, "a", add_special_tokens=False)
            whole = await self.encode(context, "a", add_special_tokens=True)
            start = next((at for at in range(len(whole)) if bare and whole[at : at + len(bare)] == bare), None)
            self._added = ([], []) if start is None else (whole[:start], whole[start + len(bare) :])
        return self._added

    async def decode(self, context: RequestContext, token_ids: list[int]) -> str:
        if len(token_ids) > (most := max(MAX_TOKENS, self.context_length)):
            raise invalid(f"`tokens` may have at most {most:,} ids. Send them in parts.", "tokens")
        size = max(self._preprocessor.spec.vocab_size, self._vocabulary.size)
        context.size += VALUE_BYTES * len(token_ids)
        return await offload(context.size, lambda: self._vocabulary.decode(check_ids(token_ids, size, "tokens")))

    async def names(self, context: RequestContext, token_ids: list[int]) -> list[str]:
        names = await offload(context.size, listed, map(self._vocabulary.name_of, token_ids))
        hold(context, names, 2 * VALUE_BYTES * len(names))
        return names


async def _listed(context: RequestContext, tokens: bytes) -> list[int]:
    context.size += VALUE_BYTES * len(tokens) // TOKEN_BYTES
    hold(context, token_ids := await offload(context.size, listed, memoryview(tokens).cast("I")))
    return token_ids
