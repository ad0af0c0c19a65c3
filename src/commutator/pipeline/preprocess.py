"""From an OpenAI request's options to token requests. Only what passes here reaches an engine."""

import secrets
from typing import Any

import msgspec

from commutator.model.card import TEMPLATE_FILE, TokenSpec
from commutator.pipeline.conversation import Conversations
from commutator.pipeline.pool import WorkerPool
from commutator.pipeline.prompts import Prompts
from commutator.protocol.errors import invalid, unsupported
from commutator.protocol.messages import TOKEN_BYTES, Sampling, Stopping, TokenRequest
from commutator.protocol.openai import GenerationRequest, Nvext

# OpenAI's options, then vLLM's, that would change the answer, and the values with which they do not.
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


class Preprocessor:
    def __init__(self, spec: TokenSpec, files: dict[str, bytes], pool: WorkerPool) -> None:
        self._spec = spec
        self.prompts = Prompts(spec, files, pool)
        self.conversations = Conversations(spec, files, self.prompts.vocabulary) if TEMPLATE_FILE in files else None

    def token_requests(
        self, request: GenerationRequest, prompt: bytes, schema: str | None, request_id: str
    ) -> list[TokenRequest]:
        """One for each of the `n` choices."""
        request.refuse(_NEUTRAL_VALUES, "commutator cannot honour it")
        stopping = self._stopping(request, len(prompt) // TOKEN_BYTES)
        if schema and (stopping.min_tokens or stopping.ignore_eos):
            raise unsupported("min_tokens" if stopping.min_tokens else "ignore_eos", "a schema decides where JSON ends")
        self.prompts.check_ids(list(request.logit_bias or ()), "logit_bias")
        defaults = self._spec.sampling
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
            tuple(self.prompts.check_ids(request.stop_token_ids or [], "stop_token_ids")),
            bool(request.ignore_eos or nvext.ignore_eos),
            tuple(filter(None, stops)),
        )


def _for_choice(sampling: Sampling, choice: int) -> Sampling:
    """With one seed for all, the choices would be the same."""
    if choice == 0 or sampling.seed is None:
        return sampling
    return msgspec.structs.replace(sampling, seed=(sampling.seed + choice) % (1 << 63))
