"""From an OpenAI request to token requests. Only what passes here reaches an engine."""

import asyncio
import secrets
from typing import Any

import msgspec

from commutator.model.card import TEMPLATE_FILE, TOKENIZER_FILE, TokenSpec
from commutator.model.template import ChatTemplate
from commutator.model.tokenizer import Tokenizer
from commutator.protocol.errors import invalid, unsupported
from commutator.protocol.messages import TOKEN_BYTES, Sampling, Stopping, TokenRequest, pack_tokens
from commutator.protocol.openai import (
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    Nvext,
    text_of,
)

# Longer text is tokenized on a thread, so that other streams keep flowing.
_INLINE_CHARACTERS = 32_000
# No real text has this many characters a token, so longer text is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 128
_ROLES = ("system", "developer", "user", "assistant", "tool")

# Options that would change the answer, and the values with which they do not.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
}


class Preprocessor:
    def __init__(self, spec: TokenSpec, files: dict[str, bytes]) -> None:
        self._spec = spec
        self.tokenizer = Tokenizer(files[TOKENIZER_FILE].decode())
        source = files.get(TEMPLATE_FILE)
        self.template = None if source is None else ChatTemplate(source.decode(), spec.special_tokens)

    async def chat_prompt(self, request: ChatRequest) -> bytes:
        if self.template is None:
            raise invalid("This model has no chat template, so it cannot chat. Use /v1/completions.", "messages")
        text = self.template.render(
            [_for_template(message) for message in request.messages], request.chat_template_kwargs
        )
        # The template prints the special tokens that it wants.
        return await self._tokenize(text, "messages", add_special_tokens=False)

    async def completion_prompts(self, request: CompletionRequest) -> list[bytes]:
        prompts = request.prompts()
        return [
            await self._tokenize(prompt, "prompt", add_special_tokens=True)
            if isinstance(prompt, str)
            else self._check_length(pack_tokens(self._check_ids(prompt, "prompt")), "prompt")
            for prompt in prompts
        ]

    def token_requests(self, request: GenerationRequest, prompt: bytes, request_id: str) -> list[TokenRequest]:
        """One for each of the `n` choices."""
        body = request.body
        for name in _NEUTRAL_VALUES.keys() & body.keys():
            if body[name] is not None and body[name] not in _NEUTRAL_VALUES[name]:
                raise unsupported(name, "this model's engine cannot honour it. Leave it out")
        stopping = self._stopping(request, len(prompt) // TOKEN_BYTES)
        self._check_ids(list(request.logit_bias or ()), "logit_bias")
        schema = request.output_schema
        sampling = Sampling(
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            min_p=request.min_p,
            # Some engines can resume structured output only by making the same tokens again.
            seed=secrets.randbits(31) if schema and request.seed is None else request.seed,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            repetition_penalty=request.repetition_penalty,
            logit_bias=request.logit_bias,
        )
        return [
            TokenRequest(
                f"{request_id}-{choice}",
                prompt,
                stopping,
                _for_choice(sampling, choice),
                logprobs=request.logprob_alternatives,
                json_schema=schema,
                salt=request.cache_salt or "",
            )
            for choice in range(request.n or 1)
        ]

    def _stopping(self, request: GenerationRequest, prompt_tokens: int) -> Stopping:
        room = self._spec.context_length - prompt_tokens
        max_tokens = min(request.token_limit or room, room)
        nvext = request.nvext or Nvext()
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
            tuple(self._check_ids(request.stop_token_ids or [], "stop_token_ids")),
            bool(request.ignore_eos or nvext.ignore_eos),
            tuple(filter(None, stops)),
        )

    async def _tokenize(self, text: str, param: str, *, add_special_tokens: bool) -> bytes:
        if len(text) > self._spec.context_length * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters", param)
        if len(text) > _INLINE_CHARACTERS:
            prompt = await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens=add_special_tokens)
        else:
            prompt = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return self._check_length(prompt, param)

    def _check_length(self, prompt: bytes, param: str) -> bytes:
        if not prompt:
            raise invalid("The prompt is empty. Send at least one token.", param)
        if (length := len(prompt) // TOKEN_BYTES) >= self._spec.context_length:
            raise self._too_long(f"{length} tokens", param)
        return prompt

    def _too_long(self, size: str, param: str) -> Exception:
        return invalid(
            f"The prompt has {size}, but this model's maximum context length is {self._spec.context_length} tokens, "
            "the answer included. Shorten the prompt.",
            param,
            "context_length_exceeded",
        )

    def _check_ids(self, token_ids: list[int], param: str) -> list[int]:
        if token_ids and not 0 <= min(token_ids) <= max(token_ids) < self._spec.vocab_size:
            raise invalid(f"Token ids in `{param}` must be between 0 and {self._spec.vocab_size - 1}.", param)
        return token_ids


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    role = message.get("role")
    if role not in _ROLES:
        raise invalid(f"Each message needs a `role`, one of {', '.join(_ROLES)}.", "messages")
    # Templates test whether a key is there, so one that is null must not be.
    cleaned = {key: value for key, value in message.items() if value is not None}
    cleaned["role"] = "system" if role == "developer" else role
    cleaned["content"] = text_of(message.get("content"))
    return cleaned


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """With one seed for all, the choices would be the same."""
    if choice == 0 or sampling.seed is None:
        return sampling
    return msgspec.structs.replace(sampling, seed=(sampling.seed + choice) % (1 << 63))
