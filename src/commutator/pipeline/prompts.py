"""From text or token ids to a prompt that fits the model."""

import asyncio

import msgspec

from commutator.model.card import TEMPLATE_FILE, TOKENIZER_FILE, VOCABULARY_FILE, TokenSpec
from commutator.model.text.detokenizer import Vocabulary, VocabularyTable
from commutator.model.text.tokenizer import Tokenizer
from commutator.pipeline.pool import WorkerPool
from commutator.protocol.errors import RequestError, invalid
from commutator.protocol.messages import TOKEN_BYTES, TOKENIZE, TokenizeRequest, pack_tokens

# Longer text is tokenized on a thread, so that other streams keep flowing.
_INLINE_CHARACTERS = 32_000
# No real text has this many characters a token, so longer text is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 128
_PACKED_IDS = msgspec.msgpack.Decoder(bytes)


class Prompts:
    def __init__(self, spec: TokenSpec, files: dict[str, bytes], pool: WorkerPool) -> None:
        self._spec = spec
        self._pool = pool
        # Some templates print their markers through variables.
        printed = "".join([files.get(TEMPLATE_FILE, b"").decode(), *spec.special_tokens.values()])
        self._tokenizer = Tokenizer(files[TOKENIZER_FILE].decode(), printed) if TOKENIZER_FILE in files else None
        self.vocabulary = (
            self._tokenizer.vocabulary
            if self._tokenizer
            else Vocabulary(msgspec.msgpack.decode(files[VOCABULARY_FILE], type=VocabularyTable))
        )
        self._bos = spec.special_tokens.get("bos_token")

    async def speed_up(self) -> None:
        if self._tokenizer:
            await asyncio.to_thread(self._tokenizer.speed_up)

    async def tokenize(self, text: str, param: str, *, add_special_tokens: bool, salt: str = "") -> bytes:
        if len(text) > self._spec.context_length * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters", param)
        if self._tokenizer is None:
            return await self._pool.ask(TOKENIZE, TokenizeRequest(text, add_special_tokens), _PACKED_IDS)
        if len(text) > _INLINE_CHARACTERS:
            return await asyncio.to_thread(
                self._tokenizer.encode, text, add_special_tokens=add_special_tokens, salt=salt
            )
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, salt=salt)

    async def plain(self, prompt: str | list[int], param: str, *, room: int = 1) -> bytes:
        """A prompt that no template has touched."""
        if not isinstance(prompt, str):
            return self.check_length(pack_tokens(self.check_ids(prompt, param)), param, room)
        tokens = await self.tokenize(prompt, param, add_special_tokens=True)
        first, second = tokens[:TOKEN_BYTES], tokens[TOKEN_BYTES : 2 * TOKEN_BYTES]
        if self._bos and first == second and prompt.startswith(self._bos) and not prompt.startswith(self._bos * 2):
            # The client rendered a template itself, and the tokenizer has added another BOS.
            tokens = tokens[TOKEN_BYTES:]
        return self.check_length(tokens, param, room)

    def check_length(self, prompt: bytes, param: str, room: int = 1) -> bytes:
        if not prompt:
            raise invalid("The prompt is empty. Send at least one token.", param)
        if (length := len(prompt) // TOKEN_BYTES) + room > self._spec.context_length:
            raise self._too_long(f"{length} tokens", param)
        return prompt

    def check_ids(self, token_ids: list[int], param: str) -> list[int]:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._spec.vocab_size:
            raise invalid(f"Token ids in `{param}` must be between 0 and {self._spec.vocab_size - 1}.", param)
        return token_ids

    def _too_long(self, size: str, param: str) -> RequestError:
        return invalid(
            f"The prompt has {size}, but this model's maximum context length is {self._spec.context_length} tokens, "
            "any answer included. Shorten the prompt.",
            param,
            "context_length_exceeded",
        )
