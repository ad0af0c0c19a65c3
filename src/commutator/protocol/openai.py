"""OpenAI's requests, validated. Unknown fields are accepted; null means the same as absent."""

import re
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from commutator.protocol.errors import invalid, unsupported

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
ANY_JSON_OBJECT = '{"type":"object"}'

_Count = Annotated[int, Meta(ge=0, le=1 << 31)]
_Positive = Annotated[int, Meta(ge=1, le=1 << 31)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]

_ERROR_PLACE = re.compile(r" - at (?:`key` in )?`\$\.(.+)`$")
_MISSING_FIELD = re.compile(r"missing required field `(\w+)`")


class StreamOptions(Struct):
    include_usage: bool | None = None


class Nvext(Struct):
    """Where load generators written for Dynamo put these options."""

    ignore_eos: bool | None = None
    min_tokens: _Count | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: str
    json_schema: NamedSchema | None = None


class GenerationRequest(Struct, kw_only=True, dict=True):
    """The options that chat and text completions share."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    max_tokens: _Positive | None = None
    min_tokens: _Count | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] | None = None
    stop_token_ids: list[_Count] | None = None
    ignore_eos: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Meta(ge=-1, le=1 << 31)] | None = None
    min_p: _Share | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    cache_salt: str | None = None
    nvext: Nvext | None = None

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise invalid("The request must be a JSON object.")
        try:
            request = msgspec.convert(body, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise _explain(str(error)) from None
        request.__dict__["body"] = body
        return request

    @property
    def body(self) -> dict[str, Any]:
        """The request as it came, with the fields that are not declared here."""
        body: dict[str, Any] = self.__dict__["body"]
        return body

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def logprob_alternatives(self) -> int | None:
        raise NotImplementedError

    @property
    def output_schema(self) -> str | None:
        match self.response_format:
            case None | ResponseFormat("text"):
                return None
            case ResponseFormat("json_object"):
                return ANY_JSON_OBJECT
            case ResponseFormat("json_schema", NamedSchema(dict() as schema)):
                return msgspec.json.encode(schema).decode()
            case ResponseFormat("json_schema"):
                raise invalid("`response_format` needs `json_schema.schema`, a JSON Schema.", "response_format")
        raise unsupported("response_format", "its `type` must be text, json_object or json_schema")


def _explain(problem: str) -> Exception:
    if place := _ERROR_PLACE.search(problem):
        return invalid(f"`{place[1]}` is not valid: {problem[: place.start()]}.", re.split(r"[.\[]", place[1])[0])
    if missing := _MISSING_FIELD.search(problem):
        return invalid(f"`{missing[1]}` is required.", missing[1])
    return invalid(f"The request is not valid: {problem}.")


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    max_completion_tokens: _Positive | None = None
    logprobs: bool | None = None
    top_logprobs: _Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def logprob_alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | Annotated[list[str | _Count | list[_Count]], Meta(min_length=1)]
    logprobs: _Alternatives | Literal[False] | None = None

    @property
    def logprob_alternatives(self) -> int | None:
        return None if self.logprobs is False else self.logprobs

    def prompts(self) -> list[str | list[int]]:
        prompts = self._split_prompts()
        if len(prompts) * (self.n or 1) > MAX_CHOICES:
            raise invalid(f"Prompts times `n` may be at most {MAX_CHOICES}. Send several requests.", "prompt")
        return prompts

    def _split_prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        token_ids = [item for item in self.prompt if isinstance(item, int)]
        if not token_ids:
            return [item for item in self.prompt if not isinstance(item, int)]
        if len(token_ids) < len(self.prompt):
            raise invalid("`prompt` must be text, token ids, or a list of either.", "prompt")
        return [token_ids]


def text_of(content: Any) -> str:
    """A message's content: text, a list of text parts, or null."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise invalid("A message's `content` must be text or a list of parts.", "messages")
    for part in content:
        if part.get("type") != "text":
            raise unsupported("messages", f"this model takes only `text` parts, not {part.get('type')!r}")
        if not isinstance(part.get("text"), str):
            raise invalid("A `text` part must have a `text` string.", "messages")
    return "\n".join(part["text"] for part in content)
