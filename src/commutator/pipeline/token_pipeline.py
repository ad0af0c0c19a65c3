"""The pipeline for engines that take token ids: it tokenizes a request, dispatches each choice, and detokenizes."""

import asyncio
from array import array
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from commutator.dispatch.dispatcher import Dispatcher
from commutator.dispatch.encoding import Attachment
from commutator.dispatch.job import LastOutput
from commutator.model.parsing.parser import Parser, Syntax
from commutator.model.text.detokenizer import Detokenizer, Vocabulary
from commutator.pipeline.conversation import Turn
from commutator.pipeline.embedding_inputs import EmbeddingInputs
from commutator.pipeline.generation import Generation, Pipeline, Sink, Usage, Vector
from commutator.pipeline.json_schema import enforceable
from commutator.pipeline.postprocess import OUTPUTS, ChoiceDecoder, ScoringDecoder
from commutator.pipeline.preprocess import Preprocessor, refuse_set_length
from commutator.pipeline.sinks import Echoing, Parsing
from commutator.pipeline.steps import Send, Steps
from commutator.pipeline.tokenizing import Tokenizing
from commutator.pipeline.tool_calls.decoder import GatedDecoder
from commutator.pipeline.tool_calls.gate import Gate
from commutator.pipeline.tool_calls.steps import CallSteps
from commutator.protocol.context import RequestContext
from commutator.protocol.messages import TOKEN_BYTES, Stopping, TokenOutput, TokenRequest
from commutator.protocol.openai import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest
from commutator.runtime.offload import INLINE_BYTES, offload
from commutator.runtime.tasks import all_of

# One request's long list of inputs must not fill the queue that all requests share.
_CONCURRENT_INPUTS = 128


class _PlannedChoice(Struct):
    request: TokenRequest
    vocabulary: Vocabulary
    wrap: Callable[[Sink], Sink] | None = None
    attachments: tuple[Attachment, ...] = ()
    steps: Steps | None = None
    call_steps: CallSteps | None = None


class _Starts:
    """Spreads the starts of one request's prompts over turns of the event loop, since each is hashed and sent."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._bytes = 0

    async def wait(self, size: int) -> None:
        async with self._lock:
            if self._bytes >= INLINE_BYTES:
                await asyncio.sleep(0)
                self._bytes = 0
            self._bytes += size


class TokenPipeline(Pipeline):
    def __init__(self, preprocessor: Preprocessor, dispatcher: Dispatcher) -> None:
        self._preprocessor = preprocessor
        self._dispatcher = dispatcher
        self.can_chat = preprocessor.conversations is not None
        self.can_see = preprocessor.can_see
        self.tokenizing = Tokenizing(preprocessor)
        self._embedding_inputs = EmbeddingInputs(preprocessor, self.tokenizing)

    async def speed_up(self) -> None:
        await self._preprocessor.speed_up()

    async def chat(self, context: RequestContext, request: ChatRequest) -> Generation:
        request.refuse({"echo": (False,)}, "it is for /v1/completions")
        turn, prompt = await self._preprocessor.chat_prompt(context, request)
        self._preprocessor.check_length(prompt.tokens, "messages")
        schema = turn.schema and await offload(context.size, _enforced, context, request, turn.schema)
        given = context.id, request, prompt.tokens, schema, prompt.spans, prompt.files
        requests = await offload(context.size, self._preprocessor.token_requests, *given)
        if turn.syntax is None:
            vocabulary = self._preprocessor.vocabulary
            choices = [_PlannedChoice(one, vocabulary, None, prompt.attachments) for one in requests]
        else:
            parsed = await self._parsed(context, request, turn, turn.syntax, requests[0])
            stopping = replace(requests[0].stopping, stop_strings=())
            choices = [
                replace(parsed, request=replace(one, stopping=stopping), attachments=prompt.attachments)
                for one in requests
            ]
        return self._generation(context, choices, request.n)

    async def _parsed(
        self, context: RequestContext, request: ChatRequest, turn: Turn, syntax: Syntax, first: TokenRequest
    ) -> _PlannedChoice:
        """Plans a choice whose text holds reasoning or calls."""
        preprocessor, several = self._preprocessor, request.parallel_tool_calls is not False
        special = syntax.markers_among(preprocessor.vocabulary.special)
        choice = _PlannedChoice(first, preprocessor.vocabulary.showing(special))

        def wrap(sink: Sink) -> Sink:
            parser = Parser(syntax, special)
            return Parsing(
                sink, Gate(turn.calls, parser) if turn.calls else parser, first.stopping, several_calls=several
            )

        choice.wrap, budget = wrap, request.thinking_token_budget if turn.reasoning_closer else None
        if turn.free_until is not None or turn.binds_at_content or budget is not None:
            ids = [await preprocessor.marker(context, text) for text in (turn.reasoning_closer, *turn.content_leads)]
            choice.steps = Steps(syntax, choice.vocabulary, turn.free_until, turn.binds_at_content, budget, *ids)
        if rules := turn.calls:
            if rules.forced:
                refuse_set_length(first.stopping)
            context.ignored_keywords = [*context.ignored_keywords, *rules.ignored_keywords]
            tokenize = partial(preprocessor.encode_with_markers, context, salt=first.salt)
            limit, blocks = preprocessor.spec.context_length, preprocessor.engine_renders_all
            choice.call_steps = CallSteps(rules, syntax, special, turn.text, limit, tokenize, blocks)
        return choice

    async def count_tokens(self, context: RequestContext, request: ChatRequest) -> int:
        _, prompt = await self._preprocessor.chat_prompt(context, request, must_fit=False)
        return len(prompt.tokens) // TOKEN_BYTES

    async def complete(self, context: RequestContext, request: CompletionRequest) -> Generation:
        preprocessor, choices = self._preprocessor, []
        if isinstance(request.prompt, list) and isinstance(request.prompt[0], int):
            # Millions of ids are refused, and freed, without waiting for a thread.
            preprocessor.check_count(len(request.prompt), "prompt")
        prompts, schema = await offload(
            context.size, lambda: (request.prompts(), _enforced(context, request, request.output_schema))
        )
        for number, given in enumerate(prompts):
            if number:
                await asyncio.sleep(0)
            prompt = await preprocessor.plain_prompt(context, given, "prompt")
            name = f"{context.id}-{number}"
            requests = await offload(context.size, preprocessor.token_requests, name, request, prompt, schema)
            wrap = await offload(context.size, self._echo, given) if request.echo else None
            if request.echo and request.logprob_alternatives is not None:
                requests = [replace(one, score_prompt=True) for one in requests]
            choices += [_PlannedChoice(one, preprocessor.vocabulary, wrap) for one in requests]
        return self._generation(context, choices, request.n)

    def _echo(self, prompt: str | list[int]) -> Callable[[Sink], Sink]:
        decoder = Detokenizer(self._preprocessor.vocabulary)
        text = prompt if isinstance(prompt, str) else "".join(map(decoder.push, prompt)) + decoder.flush()
        return lambda sink: Echoing(sink, text)

    async def embed(self, context: RequestContext, request: EmbeddingRequest) -> list[Vector]:
        prompts = await self._embedding_inputs.prompts(context, request)
        return await self._vectors(context, [(prompt, 0) for prompt in prompts])

    async def rerank(self, context: RequestContext, query: str, documents: list[str], cut: int | None) -> list[float]:
        pairs = await self._preprocessor.pairs(query, documents, cut)
        return [score for (score,) in await self._vectors(context, pairs)]

    async def _vectors(self, context: RequestContext, inputs: list[tuple[bytes, int]]) -> list[Vector]:
        """Each input is a prompt, and the start of its second segment."""
        waiting, vectors, starts = enumerate(inputs), dict[int, Vector](), _Starts()
        context.prompt_tokens = sum(len(prompt) for prompt, _ in inputs) // TOKEN_BYTES

        async def compute() -> None:
            for number, (prompt, second) in waiting:
                await starts.wait(len(prompt))
                sent = TokenRequest(
                    f"{context.id}-{number}", prompt, Stopping(max_tokens=1), salt=context.salt, second_segment=second
                )
                await self._dispatcher.generate(context, sent, receiver := LastOutput(OUTPUTS))
                vectors[number] = array("f", receiver.output().embedding or b"")

        await all_of(compute() for _ in inputs[:_CONCURRENT_INPUTS])
        return [vectors[number] for number in range(len(inputs))]

    def _generation(
        self, context: RequestContext, choices: list[_PlannedChoice], each_prompt: int | None
    ) -> Generation:
        if len(choices) == 1:
            context.prompt_tokens = choices[0].request.prompt_length
            return Generation(
                1, partial(self._run_one, context, choices[0]), context.prompt_tokens, ends_with_last_delta=True
            )
        # A prompt counts once, however many choices it has.
        context.prompt_tokens = sum([choice.request.prompt_length for choice in choices[::each_prompt]])

        async def run(sink: Sink) -> Usage:
            decoders = await offload(context.size, lambda: [_decoder(*each, sink) for each in enumerate(choices)])
            context.answers, starts = [decoder.token_ids for decoder in decoders], _Starts()

            async def answer(choice: _PlannedChoice, decoder: ChoiceDecoder) -> None:
                await starts.wait(len(choice.request.prompt) + context.size)
                await self._answer(context, choice, decoder)

            try:
                await all_of(answer(*pair) for pair in zip(choices, decoders, strict=True))
            finally:
                context.cached_tokens = sum([decoder.cached_tokens or 0 for decoder in decoders[::each_prompt]])
            context.finish_reason = ",".join(sorted({decoder.finish_reason or "" for decoder in decoders}))
            reasoning_tokens = sum([decoder.reasoning_tokens for decoder in decoders])
            return Usage(context.prompt_tokens, context.output_tokens, context.cached_tokens, reasoning_tokens)

        return Generation(len(choices), run, context.prompt_tokens)

    async def _run_one(self, context: RequestContext, choice: _PlannedChoice, sink: Sink) -> Usage:
        """Nearly every request has one choice, which needs no task of its own and no sums."""
        decoder = _decoder(0, choice, sink)
        context.answers = [decoder.token_ids]
        try:
            await self._answer(context, choice, decoder)
        finally:
            context.cached_tokens = decoder.cached_tokens or 0
        context.finish_reason = decoder.finish_reason or ""
        return Usage(context.prompt_tokens, len(decoder.token_ids), context.cached_tokens, decoder.reasoning_tokens)

    async def _answer(self, context: RequestContext, choice: _PlannedChoice, decoder: ChoiceDecoder) -> None:
        generate, attachments = self._dispatcher.generate, choice.attachments
        if choice.steps or choice.call_steps:
            await _in_steps(
                choice, decoder, lambda sent, to, begun: generate(context, sent, to, attachments, begun=begun)
            )
        else:
            await generate(context, choice.request, decoder, attachments)
        if not decoder.finished:
            decoder.push(TokenOutput([], "stop"))


async def _in_steps(choice: _PlannedChoice, decoder: ChoiceDecoder, send: Send) -> None:
    # A forced call with no reasoning before it has no free start.
    starts_freely = not decoder.finished
    if starts_freely and choice.steps:
        await choice.steps.answer(choice.request, decoder, send)
    elif starts_freely:
        await send(choice.request, decoder, False)
    if choice.call_steps and isinstance(decoder, GatedDecoder):
        await choice.call_steps.finish(choice.request, decoder, send, begun=starts_freely)


def _enforced(context: RequestContext, request: GenerationRequest, schema: str | None) -> str | None:
    if schema:
        schema, dropped = enforceable(schema, strict=request.strict)
        context.ignored_keywords = [*context.ignored_keywords, *dropped]
    return schema


def _decoder(index: int, choice: _PlannedChoice, sink: Sink) -> ChoiceDecoder:
    sink = choice.wrap(sink) if choice.wrap else sink
    if choice.request.score_prompt:
        return ScoringDecoder(index, choice.request, choice.vocabulary, sink)
    given = index, choice.request.stopping, choice.vocabulary, sink
    if not (choice.wrap and isinstance(sink, Parsing)):
        return ChoiceDecoder(*given)
    sink.decoder = GatedDecoder(*given, sink.parser) if isinstance(sink.parser, Gate) else ChoiceDecoder(*given)
    return sink.decoder
