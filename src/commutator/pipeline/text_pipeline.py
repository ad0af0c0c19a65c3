"""The pipeline for engines that take OpenAI requests and answer with chunks."""

from array import array
from functools import partial
from itertools import repeat
from typing import Any

import msgspec
from msgspec import Struct

from commutator.multimodal.fetch import Fetcher
from commutator.pipeline.generation import Delta, Generation, Pipeline, Sink, TokenLogprob, TokenLogprobs, Usage, Vector
from commutator.pipeline.media import inline_urls
from commutator.pipeline.migration import Migrator
from commutator.pipeline.observer import Hits, current
from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.hashing import extend_block_hashes
from commutator.protocol.messages import TEXT_BLOCK_SIZE, Task, TextRequest
from commutator.protocol.openai import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest
from commutator.runtime.stream import RemoteStream


class _Logprobs(Struct):
    """A chat's are in `content`. A text completion's are three lists side by side."""

    content: list[TokenLogprobs] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None

    def entries(self) -> list[TokenLogprobs] | None:
        if not self.tokens:
            return self.content
        tops = self.top_logprobs or repeat(None)
        return [
            TokenLogprobs(token, logprob, None, [TokenLogprob(*other) for other in (top or {}).items()])
            for token, logprob, top in zip(self.tokens, self.token_logprobs or (), tops, strict=False)
        ]


class _Choice(Struct):
    index: int = 0
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None
    # vLLM's, and TensorRT-LLM's: a stop string or a token id.
    stop_reason: Any = None
    logprobs: _Logprobs | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Embedding(Struct):
    embedding: list[float]
    index: int = 0


class _Embeddings(Struct):
    data: list[_Embedding]
    usage: _Usage | None = None


class _Count(Struct):
    tokens: int = 0

    def __len__(self) -> int:
        return self.tokens


class _Nowhere(Sink):
    def put(self, delta: Delta) -> bool:
        return True

    def start_over(self) -> bool:
        return True


_CHUNKS = msgspec.msgpack.Decoder(_Chunk)
_EMBEDDINGS = msgspec.msgpack.Decoder(_Embeddings)


class TextPipeline(Pipeline):
    def __init__(self, migrator: Migrator, hits: Hits, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._hits = hits
        self._migrator = migrator

    async def chat(self, request: ChatRequest, request_id: str) -> Generation:
        await inline_urls(request, self._fetcher)
        # Templates put the tools before the messages.
        return self._prepare("chat", request, request_id, [request.body.get("tools"), request.body["messages"]], 1)

    async def complete(self, request: CompletionRequest, request_id: str) -> Generation:
        prompts = request.prompts()
        return self._prepare("completions", request, request_id, prompts[0], len(prompts))

    async def embed(self, request: EmbeddingRequest, request_id: str) -> tuple[list[Vector], int]:
        request.inputs()
        await inline_urls(request, self._fetcher)
        sent = TextRequest(request_id, msgspec.json.encode({**request.body, "encoding_format": "float"}), "embeddings")
        result = await self._migrator.last_output(sent, _EMBEDDINGS)
        vectors = [array("f", item.embedding) for item in sorted(result.data, key=lambda item: item.index)]
        return vectors, (result.usage or _Usage()).prompt_tokens

    async def count_tokens(self, request: ChatRequest, request_id: str) -> int:
        """Only the engine can count, and it does so by starting to answer."""
        generation = await self.chat(ChatRequest.parse({**request.body, "max_tokens": 1}), request_id)
        return (await generation.run(_Nowhere())).prompt_tokens

    def _prepare(
        self, task: Task, request: GenerationRequest, request_id: str, prompt: Any, prompts: int
    ) -> Generation:
        hashes = extend_block_hashes([], msgspec.json.encode(prompt), TEXT_BLOCK_SIZE, request.cache_salt or "")
        choices = prompts * (request.n or 1)
        sent = TextRequest(request_id, msgspec.json.encode(request.body), task, hashes)
        return Generation(choices, partial(self._run, sent, choices), sent)

    async def _run(self, request: TextRequest, choices: int, sink: Sink) -> Usage:
        usage = Usage()
        unfinished = set(range(choices))

        details = None
        # Until the engine gives its count, a chunk stands for a token.
        counts = [_Count() for _ in range(choices)]
        if observation := current.get():
            observation.answers += counts

        def translate(chunk: _Chunk) -> bool:
            nonlocal details
            if reported := chunk.usage:
                usage.prompt_tokens = reported.prompt_tokens
                usage.completion_tokens = reported.completion_tokens
                details = reported.prompt_tokens_details
            wants_more = True
            for choice in chunk.choices:
                if choice.index in unfinished:
                    if choice.finish_reason:
                        unfinished.remove(choice.index)
                    delta = _as_delta(choice)
                    counts[choice.index].tokens += bool(delta.text or delta.extra)
                    wants_more = sink.put(delta)
            return wants_more

        async def read(chunks: RemoteStream[_Chunk]) -> None:
            while await chunks.forward(translate):
                await sink.drain()

        def start_over() -> bool:
            """A text engine cannot be told to continue, so only an answer that nobody has seen can be made again."""
            unfinished.update(range(choices))
            return sink.start_over()

        await self._migrator.run(request, _CHUNKS, read, start_over)
        if observation:
            observation.prompt_tokens = usage.prompt_tokens
            counts[0].tokens += max(0, usage.completion_tokens - sum(map(len, counts)))
        if details and details.cached_tokens is not None and request.reservation:
            usage.cached_tokens = details.cached_tokens
            self._hits.add(request.reservation, usage.prompt_tokens, usage.cached_tokens)
        for index in sorted(unfinished):
            sink.put(Delta(index, "", "stop"))
        return usage


def _as_delta(choice: _Choice) -> Delta:
    fields = {name: value for name, value in (choice.delta or {}).items() if value not in (None, []) and name != "role"}
    text = fields.pop("content", choice.text or "")
    if not isinstance(text, str):
        raise RequestError(Fault.INTERNAL, "The engine sent a chunk whose `content` is not text.")
    logprobs = choice.logprobs.entries() if choice.logprobs else None
    stop = choice.stop_reason if isinstance(choice.stop_reason, str) else None
    return Delta(choice.index, text, choice.finish_reason or None, logprobs, fields or None, stop)
