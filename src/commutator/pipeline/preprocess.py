"""Turns an OpenAI request's text and options into token requests. Only what passes here reaches an engine."""

import asyncio
import hashlib
import re
import secrets
from functools import partial
from itertools import islice
from typing import Any

import msgspec

from commutator.dispatch.dispatcher import Dispatcher
from commutator.model.card import TEMPLATE_FILE, TOKENIZER_FILE, VOCABULARY_FILE, TokenSpec
from commutator.model.chat.engine_template import EngineTemplate
from commutator.model.text.detokenizer import Vocabulary, VocabularyTable
from commutator.model.text.tokenizer import Tokenizer
from commutator.multimodal.fetch import Fetcher, refused
from commutator.pipeline.conversation import Conversations, Turn
from commutator.pipeline.media import Media, Part, Prompt, fetch_attachments, fetch_files, media_parts
from commutator.pipeline.rendering import EngineRenderer
from commutator.protocol.context import RequestContext
from commutator.protocol.errors import RequestError, invalid, unsupported
from commutator.protocol.messages import (
    TOKEN_BYTES,
    MediaFile,
    MediaSpan,
    Sampling,
    Stopping,
    TokenizeRequest,
    TokenRequest,
    pack_tokens,
    unpack_tokens,
)
from commutator.protocol.openai import ChatRequest, GenerationRequest, Nvext
from commutator.protocol.pieces import PIECE_CHARACTERS, PIECE_VALUES, encode, slices
from commutator.runtime.offload import HUGE_BYTES, offload
from commutator.runtime.tasks import all_of

# Longer text is tokenized on a thread, so that other streams keep flowing. The second is for a tokenizer that
# fastokens cannot run.
_INLINE_CHARACTERS, _SLOW_INLINE_CHARACTERS = 32_000, 8_000
# A tokenizer takes many times a text's size in memory, so longer texts take turns.
_HUGE_CHARACTERS = 2_000_000
_MAX_SALT_CHARACTERS = 4096
# No real text has this many characters a token, so longer text is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 128
_MAX_PAIR_CHARACTERS_PER_TOKEN = 32
# A text with more characters for each token of the context is unlikely to fit, so it is first counted in pieces.
_USUAL_CHARACTERS_PER_TOKEN = 8
# Cutting a text changes only the tokens around the cut.
_MAX_TOKENS_FROM_A_CUT = 256
# These options of OpenAI and vLLM would change the answer, except with the values listed.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    "best_of": (1,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    **dict.fromkeys(("audio", "web_search_options", "allowed_token_ids", "prompt_logprobs", "chat_template"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "structured_outputs", "guided_json", "guided_regex"), ()),
    **dict.fromkeys(("guided_choice", "guided_grammar"), ()),
}
_NO_EXTENSIONS = Nvext()
# This much of an engine's prompt is enough to see how it opens the answer.
_TAIL_TOKENS = 128


class Preprocessor:
    def __init__(
        self,
        spec: TokenSpec,
        files: dict[str, bytes],
        dispatcher: Dispatcher,
        fetcher: Fetcher,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """It blocks, and may wait for calls that `loop` makes to a worker."""
        self._spec = spec
        self.max_characters = spec.context_length * _MAX_CHARACTERS_PER_TOKEN
        self._usual_characters = max(PIECE_CHARACTERS, spec.context_length * _USUAL_CHARACTERS_PER_TOKEN)
        self._dispatcher = dispatcher
        # Some templates print their markers through variables.
        printed = "".join([files.get(TEMPLATE_FILE, b"").decode(), *spec.special_tokens.values()])
        self._tokenizer = Tokenizer(files[TOKENIZER_FILE].decode(), printed) if TOKENIZER_FILE in files else None
        self.vocabulary = (
            self._tokenizer.vocabulary
            if self._tokenizer
            else Vocabulary(msgspec.msgpack.decode(files[VOCABULARY_FILE], type=VocabularyTable))
        )
        self._markers: dict[str, list[int]] = {}
        self._bos = spec.special_tokens.get("bos_token")
        self._fetcher = fetcher
        self._media = Media(spec.media, dispatcher, self.vocabulary) if spec.media else None
        self._media_kinds = spec.media_kinds
        self.can_see = "image" in self._media_kinds
        self._renderer = EngineRenderer(dispatcher, self.vocabulary, loop)
        self.engine_renders_all = bool(spec.rendering and spec.rendering.all_chats)
        engine = None
        if self.engine_renders_all:
            ends = [self.vocabulary.decode([token]) for token in spec.eos_token_ids]
            engine = EngineTemplate(self._renderer.sample, ends, self.vocabulary.special)
        can_chat = engine or TEMPLATE_FILE in files
        self.conversations = Conversations(spec, files, self.vocabulary, engine) if can_chat else None

    @property
    def spec(self) -> TokenSpec:
        return self._spec

    def prepare_pairs(self) -> None:
        if self._tokenizer:
            self._tokenizer.prepare_pairs()

    async def speed_up(self) -> None:
        if self._tokenizer:
            await asyncio.to_thread(self._tokenizer.speed_up)

    async def chat_prompt(
        self, context: RequestContext, request: ChatRequest, *, must_fit: bool = True
    ) -> tuple[Turn, Prompt]:
        if self.conversations is None:
            raise invalid("This model has no chat template, so it cannot chat. Use /v1/completions.", "messages")
        parts = await offload(context.size, media_parts, request, self._media_kinds) if self._media_kinds else []
        if self.engine_renders_all or (parts and self._engine_reads({part.kind for part in parts})):
            return await self._engine_prompt(context, self.conversations, request, parts)
        if context.size > self.max_characters:
            await offload(context.size, self._check_user_text, request)
        turn = await offload(context.size, self.conversations.plan, request)
        salt = await offload(context.size, _salt, request) if request.cache_salt else ""
        # The template prints the special tokens that it wants.
        tokens = await self.tokenize(context, turn.text, "messages", must_fit, add_special_tokens=False, salt=salt)
        if not (parts and self._media):
            return turn, Prompt(tokens)
        self._media.check_places(tokens, len(parts))
        attachments = await fetch_attachments(context, parts, self._fetcher)
        encodings = await self._media.encode(context, attachments, partial(self.check_length, param="messages"))
        tokenize = partial(self.encode, context, add_special_tokens=False, salt=salt)
        return turn, await self._media.expand(turn.text, tokens, attachments, encodings, tokenize)

    def _check_user_text(self, request: ChatRequest) -> None:
        """No template drops what a user wrote, and each would copy it several times before it could be refused."""
        contents = (one.get("content") for one in request.messages if one.get("role") == "user")
        if (length := sum(len(text) for text in contents if isinstance(text, str))) > self.max_characters:
            raise self._too_long(f"at least {length} characters", "messages")

    def _engine_reads(self, kinds: set[str]) -> bool:
        """An encode worker is preferred, for as long as there is one and it can take all of the request's files."""
        spec = self._spec
        if spec.media and kinds == {spec.media.kind}:
            return spec.media.kind in spec.engine_media_kinds and not self._dispatcher.has_encoder
        if lacking := kinds - set(spec.engine_media_kinds):
            raise refused(f"This model takes {' and '.join(sorted(lacking))} parts only without other media.")
        return True

    async def _engine_prompt(
        self, context: RequestContext, conversations: Conversations, request: ChatRequest, parts: list[Part]
    ) -> tuple[Turn, Prompt]:
        if request.tools:
            await offload(context.size, request.functions)
        chats = map(encode, conversations.format.for_engine(request))
        if len(chat := await offload(context.size, next, chats, b"")) > self.max_characters:
            raise self._too_long(f"{len(chat)} bytes", "messages")
        files = await fetch_files(context, parts, self._fetcher, copies=request.n or 1)
        rendered = await self._renderer.render(context, chat, chats, files)
        tail = self.vocabulary.decode(unpack_tokens(rendered.tokens[-_TAIL_TOKENS * TOKEN_BYTES :]).tolist())
        turn = await offload(context.size, conversations.plan, request, tail)
        added = await self.marker(context, turn.text.removeprefix(tail))
        return turn, Prompt(rendered.tokens + pack_tokens(added), rendered.media, files=files)

    async def tokenize(
        self,
        context: RequestContext,
        text: str,
        param: str,
        must_fit: bool,
        *,
        add_special_tokens: bool,
        salt: str = "",
    ) -> bytes:
        """With `must_fit`, a text that is far longer than the context is refused early."""
        if len(text) > self.max_characters:
            raise self._too_long(f"{len(text)} characters", param)
        if must_fit and len(text) > self._usual_characters:
            await offload(len(text), self._check_in_pieces, text, param)
        return await self.encode(context, text, add_special_tokens=add_special_tokens, salt=salt)

    def _check_in_pieces(self, text: str, param: str) -> None:
        """The tokenizer would take seconds for millions of tokens, and hold the GIL while it hands them over."""
        if self._tokenizer is None:
            return
        least = 0
        for piece in slices(text, PIECE_CHARACTERS):
            least += self._tokenizer.count(piece) - _MAX_TOKENS_FROM_A_CUT
            if least > self._spec.context_length:
                raise self._too_long(f"at least {least} tokens", param)

    async def encode(self, context: RequestContext, text: str, *, add_special_tokens: bool, salt: str = "") -> bytes:
        """Tokenizes a text of any length."""
        if self._tokenizer is None:
            return await self._dispatcher.tokenize(context, TokenizeRequest(text, add_special_tokens))
        if len(text) <= _SLOW_INLINE_CHARACTERS or (len(text) <= _INLINE_CHARACTERS and self._tokenizer.is_fast):
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, salt=salt)
        # Tokenizers let go of the GIL, so several can run side by side.
        work = partial(self._tokenizer.encode, text, add_special_tokens=add_special_tokens, salt=salt)
        return await (offload(HUGE_BYTES, work) if len(text) > _HUGE_CHARACTERS else asyncio.to_thread(work))

    async def encode_with_markers(self, context: RequestContext, text: str, salt: str = "") -> bytes:
        """Tokenizes a text that we wrote in the model's own format."""
        if self._tokenizer or not self.engine_renders_all:
            return await self.encode(context, text, add_special_tokens=False, salt=salt)
        # Mistral's tokenizer never makes a special token from its text.
        special = self.vocabulary.special
        present = sorted((name for name in special if name and name in text), key=len, reverse=True)

        async def encode(piece: str) -> bytes:
            if piece in special:
                return pack_tokens([special[piece]])
            return await self.encode(context, piece, add_special_tokens=False)

        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return b"".join(await all_of(encode(piece) for piece in pieces if piece))

    async def marker(self, context: RequestContext, text: str) -> list[int]:
        """Tokenizes a text of the model's own format. There are only a few, so they are kept."""
        if text not in self._markers:
            self._markers[text] = unpack_tokens(await self.encode_with_markers(context, text)).tolist()
        return self._markers[text]

    async def plain_prompt(self, context: RequestContext, prompt: str | list[int], param: str) -> bytes:
        """Tokenizes a prompt that no template has touched."""
        if not isinstance(prompt, str):
            self.check_count(len(prompt), param)
            return await offload(context.size, lambda: pack_ids(check_ids(prompt, self._spec.vocab_size, param)))
        return self.check_length(await self.plain_tokens(context, prompt, param), param)

    async def plain_tokens(self, context: RequestContext, prompt: str, param: str, *, must_fit: bool = True) -> bytes:
        """Tokenizes a text with its special tokens, which may turn out to be more than the context holds."""
        tokens = await self.tokenize(context, prompt, param, must_fit, add_special_tokens=True)
        first, second = tokens[:TOKEN_BYTES], tokens[TOKEN_BYTES : 2 * TOKEN_BYTES]
        if self._bos and first == second and prompt.startswith(self._bos) and not prompt.startswith(self._bos * 2):
            # The client rendered a template itself, and the tokenizer has added another BOS.
            tokens = tokens[TOKEN_BYTES:]
        return tokens

    async def pairs(self, query: str, documents: list[str], cut: int | None) -> list[tuple[bytes, int]]:
        if self._tokenizer is None:
            raise invalid("This model's tokenizer is Python code, which cannot be used for reranking.", "model")
        # Text beyond this would be cut anyway, so it is not tokenized.
        limit = self._spec.context_length
        query, *documents = (text[: limit * _MAX_PAIR_CHARACTERS_PER_TOKEN] for text in (query, *documents))
        limit = cut if cut is not None and 0 <= cut < limit else limit
        if limit < (least := self._tokenizer.shortest_pair):
            raise invalid(f"`truncate_prompt_tokens` must be -1, or at least {least}.", "truncate_prompt_tokens")
        return await asyncio.to_thread(self._tokenizer.encode_pairs, query, documents, limit)

    def check_length(self, prompt: bytes, param: str, room: int = 1) -> bytes:
        self.check_count(len(prompt) // TOKEN_BYTES, param, room)
        return prompt

    def check_count(self, tokens: int, param: str, room: int = 1) -> None:
        if not tokens:
            raise invalid("The prompt is empty. Send at least one token.", param)
        if tokens + room > self._spec.context_length:
            raise self._too_long(f"{tokens} tokens", param)

    def _too_long(self, size: str, param: str) -> RequestError:
        return invalid(
            f"The prompt has {size}, but this model's maximum context length is {self._spec.context_length} tokens, "
            "any answer included. Shorten the prompt.",
            param,
            "context_length_exceeded",
        )

    def token_requests(
        self,
        id_prefix: str,
        request: GenerationRequest,
        prompt: bytes,
        schema: str | None,
        media: tuple[MediaSpan, ...] = (),
        files: tuple[MediaFile, ...] = (),
    ) -> list[TokenRequest]:
        """Returns one request for each of the `n` choices."""
        request.refuse(_NEUTRAL_VALUES, "commutator cannot honour it")
        stopping = self._stopping(request, len(prompt) // TOKEN_BYTES)
        if schema:
            refuse_set_length(stopping)
        if request.logit_bias:
            # The keys differ, so one more than the vocabulary has is enough to find one outside it.
            size = self._spec.vocab_size
            check_ids(list(islice(request.logit_bias, size + 1)), size, "logit_bias")
        defaults, salt = self._spec.sampling, _salt(request)
        sampling = Sampling(
            temperature=defaults.temperature if request.temperature is None else request.temperature,
            top_p=defaults.top_p if request.top_p is None else request.top_p,
            top_k=defaults.top_k if request.top_k is None else request.top_k,
            min_p=defaults.min_p if request.min_p is None else request.min_p,
            # Some engines can resume structured output only by making the same tokens again.
            seed=secrets.randbits(31) if schema and request.seed is None else request.seed,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty or defaults.repetition_penalty,
            logit_bias=request.logit_bias,
        )
        return [
            TokenRequest(
                f"{id_prefix}-{choice}",
                prompt,
                stopping,
                _for_choice(sampling, choice),
                logprobs=request.logprob_alternatives,
                json_schema=schema,
                salt=salt,
                media=media,
                files=files,
                automatic_seed=sampling.seed != request.seed,
            )
            for choice in range(request.n or 1)
        ]

    def _stopping(self, request: GenerationRequest, prompt_tokens: int) -> Stopping:
        room = self._spec.context_length - prompt_tokens
        max_tokens = min(request.token_limit or room, room)
        nvext = request.nvext or _NO_EXTENSIONS
        min_tokens = request.min_tokens or nvext.min_tokens or 0
        if min_tokens > max_tokens:
            raise invalid(
                f"`min_tokens` is {min_tokens}, but `max_tokens` and the context leave room for {max_tokens}.",
                "min_tokens",
            )
        stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        return Stopping(
            max_tokens,
            min_tokens,
            self._spec.eos_token_ids,
            self._stop_token_ids(request.stop_token_ids) if request.stop_token_ids else (),
            bool(request.ignore_eos or nvext.ignore_eos),
            tuple(filter(None, stops)),
        )

    def _stop_token_ids(self, given: list[int]) -> tuple[int, ...]:
        """Repeats are dropped, since each choice sends these to its worker."""
        distinct: dict[int, None] = {}
        for some in slices(given, PIECE_VALUES):
            distinct |= dict.fromkeys(check_ids(some, self._spec.vocab_size, "stop_token_ids"))
        return tuple(distinct)


def check_ids(token_ids: list[int], vocab_size: int, param: str) -> list[int]:
    if not all(min(some) >= 0 and max(some) < vocab_size for some in slices(token_ids, PIECE_VALUES)):
        raise invalid(f"Token ids in `{param}` must be between 0 and {vocab_size - 1}.", param)
    return token_ids


def pack_ids(token_ids: list[int]) -> bytes:
    return b"".join([pack_tokens(some) for some in slices(token_ids, PIECE_VALUES)])


def _salt(request: GenerationRequest) -> str:
    """A digest stands in for a long salt, since each choice sends it to its worker."""
    if len(salt := request.cache_salt or "") <= _MAX_SALT_CHARACTERS:
        return salt
    digest = hashlib.sha256()
    for piece in slices(salt, PIECE_CHARACTERS):
        digest.update(piece.encode())
    return digest.hexdigest()


def refuse_set_length(stopping: Stopping) -> None:
    if stopping.min_tokens or stopping.ignore_eos:
        raise unsupported("min_tokens" if stopping.min_tokens else "ignore_eos", "a schema decides where JSON ends")


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """With one seed for all, the choices would be the same."""
    if choice == 0 or sampling.seed is None:
        return sampling
    return msgspec.structs.replace(sampling, seed=(sampling.seed + choice) % (1 << 63))
