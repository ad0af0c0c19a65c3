"""The pipeline for engines that take token ids: render, tokenize, route, detokenize."""

import asyncio
from array import array
from collections.abc import Callable

import msgspec
from msgspec import Struct

from commutator.model.parsing.parser import Parser
from commutator.model.text.detokenizer import Detokenizer, Vocabulary
from commutator.pipeline.conversation import Turn
from commutator.pipeline.encoders import Attachment
from commutator.pipeline.generation import Generation, Pipeline, Sink, Usage, Vector
from commutator.pipeline.helpers import Helpers, Preparation
from commutator.pipeline.media import Media, Prompt
from commutator.pipeline.migration import Migrator
from commutator.pipeline.observer import Hits, current
from commutator.pipeline.postprocess import ChoiceDecoder
from commutator.pipeline.preprocess import Preprocessor
from commutator.pipeline.sinks import Echoing, Parsing
from commutator.pipeline.tasks import all_of
from commutator.protocol.errors import invalid, unsupported
from commutator.protocol.messages import TOKEN_BYTES, Stopping, TokenOutput, TokenRequest
from commutator.protocol.openai import ChatRequest, CompletionRequest, EmbeddingRequest
from commutator.runtime.stream import RemoteStream

_OUTPUTS = msgspec.msgpack.Decoder(TokenOutput)
# Of one request, so that a long list does not fill the queue that all requests share.
_CONCURRENT_INPUTS = 128


class _Choice(Struct):
    request: TokenRequest
    vocabulary: Vocabulary
    wrap: Callable[[Sink], Sink] | None = None
    free_until: int | None = None
    attachments: tuple[Attachment, ...] = ()
    reasoning_tokens: int = 0


class TokenPipeline(Pipeline):
    def __init__(
        self, preprocessor: Preprocessor, migrator: Migrator, hits: Hits, helpers: Helpers, media: Media | None
    ) -> None:
        self._helpers = helpers
        self._media = media
        self._hits = hits
        self._preprocessor = preprocessor
        self._prompts = preprocessor.prompts
        self._migrator = migrator
        self.can_chat = preprocessor.conversations is not None

    async def speed_up(self) -> None:
        await self._prompts.speed_up()

    async def chat(self, request: ChatRequest, request_id: str) -> Generation:
        request.refuse({"echo": (False,)}, "it is for /v1/completions")
        turn, prompt = await self._render(request)
        self._prompts.check_length(prompt.tokens, "messages")
        requests = self._preprocessor.token_requests(request, prompt.tokens, turn.schema, request_id)
        for one in requests:
            one.media = prompt.spans
        vocabulary, wrap = self._prompts.vocabulary, None
        if syntax := turn.syntax:
            special = tuple(marker for marker in syntax.markers if marker in vocabulary.special)
            vocabulary = vocabulary.showing(special)
            stopping = requests[0].stopping
            for one in requests:
                one.stopping = msgspec.structs.replace(stopping, stop_strings=())

            def wrap(sink: Sink) -> Sink:
                several = request.parallel_tool_calls is not False
                return Parsing(sink, Parser(syntax, special), stopping, several_calls=several)

        choices = [_Choice(one, vocabulary, wrap, turn.free_until, prompt.attachments) for one in requests]
        return self._generation(choices, request.n)

    async def count_tokens(self, request: ChatRequest, request_id: str) -> int:
        return len((await self._render(request))[1].tokens) // TOKEN_BYTES

    async def _render(self, request: ChatRequest) -> tuple[Turn, Prompt]:
        if self._preprocessor.conversations is None:
            raise invalid("This model has no chat template, so it cannot chat. Use /v1/completions.", "messages")
        turn = self._preprocessor.conversations.plan(request)
        # The template prints the special tokens that it wants.
        tokens = await self._prompts.tokenize(
            turn.text, "messages", add_special_tokens=False, salt=request.cache_salt or ""
        )
        if self._media is None:
            return turn, Prompt(tokens)
        return turn, await self._media.expand(
            request, tokens, lambda part: self._prompts.check_length(part, "messages")
        )

    async def complete(self, request: CompletionRequest, request_id: str) -> Generation:
        if request.echo and request.logprob_alternatives is not None:
            raise unsupported("echo", "engines give no log-probabilities for a prompt. Leave out `logprobs`")
        choices = []
        for number, given in enumerate(request.prompts()):
            prompt = await self._prompts.plain(given, "prompt")
            requests = self._preprocessor.token_requests(
                request, prompt, request.output_schema, f"{request_id}-{number}"
            )
            wrap = self._echo(given) if request.echo else None
            choices += [_Choice(one, self._prompts.vocabulary, wrap) for one in requests]
        return self._generation(choices, request.n)

    def _echo(self, prompt: str | list[int]) -> Callable[[Sink], Sink]:
        decoder = Detokenizer(self._prompts.vocabulary)
        text = prompt if isinstance(prompt, str) else "".join(map(decoder.push, prompt)) + decoder.flush()
        return lambda sink: Echoing(sink, text)

    async def embed(self, request: EmbeddingRequest, request_id: str) -> tuple[list[Vector], int]:
        places = asyncio.Semaphore(_CONCURRENT_INPUTS)
        prompts = []
        for given in request.inputs():
            prompts.append(await self._prompts.plain(given, "input", room=0))
            await asyncio.sleep(0)

        async def embed(number: int, prompt: bytes) -> Vector:
            async with places:
                sent = TokenRequest(f"{request_id}-{number}", prompt, Stopping(max_tokens=1))
                output = await self._migrator.last_output(sent, _OUTPUTS)
            return array("f", output.embedding or b"")

        vectors = await all_of(embed(*numbered) for numbered in enumerate(prompts))
        _note_prompt(prompt_tokens := sum(map(len, prompts)) // TOKEN_BYTES)
        return vectors, prompt_tokens

    def _generation(self, choices: list[_Choice], each_prompt: int | None) -> Generation:
        # A prompt counts once, however many choices it has.
        prompt_tokens = sum([choice.request.prompt_length for choice in choices[::each_prompt]])
        _note_prompt(prompt_tokens)

        async def run(sink: Sink) -> Usage:
            if len(choices) == 1:
                decoder = await self._run_choice(0, choices[0], sink)
                return Usage(
                    prompt_tokens, len(decoder.token_ids), decoder.cached_tokens or 0, choices[0].reasoning_tokens
                )
            decoders = await all_of(self._run_choice(*numbered, sink) for numbered in enumerate(choices))
            return Usage(
                prompt_tokens,
                completion_tokens=sum(len(decoder.token_ids) for decoder in decoders),
                cached_tokens=sum(decoder.cached_tokens or 0 for decoder in decoders[::each_prompt]),
                reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
            )

        return Generation(len(choices), run, choices[0].request, prompt_tokens)

    async def _run_choice(self, index: int, choice: _Choice, sink: Sink) -> ChoiceDecoder:
        request = choice.request
        sink = choice.wrap(sink) if choice.wrap else sink
        decoder = ChoiceDecoder(index, request.stopping, choice.vocabulary, sink)
        if observation := current.get():
            observation.answers.append(decoder.token_ids)
        parsing = sink if choice.wrap and isinstance(sink, Parsing) else None
        if parsing:
            parsing.decoder = decoder
        if choice.free_until is None or await self._reason(choice, choice.free_until, decoder, sink):
            await self._stream(choice, request.after(decoder.token_ids.tobytes()), decoder, decoder.push, sink)
        if not decoder.finished:
            decoder.push(TokenOutput([], "stop"))
        if request.reservation and decoder.cached_tokens is not None and not request.generated:
            self._hits.add(request.reservation, request.prompt_length, decoder.cached_tokens)
        if request.handoff and not request.generated:
            decoder.cached_tokens = max(decoder.cached_tokens or 0, request.handoff.cached_tokens)
        choice.reasoning_tokens = parsing.reasoning_tokens if parsing else 0
        return decoder

    async def _reason(self, choice: _Choice, last: int, decoder: ChoiceDecoder, sink: Sink) -> bool:
        """A request of its own with no schema, which works on any engine. True if the answer is still to come."""
        request = choice.request
        stopping = msgspec.structs.replace(request.stopping, stop_token_ids=(*request.stopping.stop_token_ids, last))

        def push(output: TokenOutput) -> bool:
            if last in decoder.token_ids[-1:]:
                return False
            if last in output.token_ids:
                del output.token_ids[output.token_ids.index(last) + 1 :]
                output.finish_reason = None
            return decoder.push(output)

        # Changed in place, because the response's headers tell of this very request.
        bound = request.stopping, request.json_schema
        request.stopping, request.json_schema = stopping, None
        await self._stream(choice, request, decoder, push, sink, lambda: last in decoder.token_ids[-1:])
        request.stopping, request.json_schema = bound
        return not decoder.finished and last in decoder.token_ids[-1:]

    async def _stream(
        self,
        choice: _Choice,
        request: TokenRequest,
        decoder: ChoiceDecoder,
        push: Callable[[TokenOutput], bool],
        sink: Sink,
        done: Callable[[], bool] = lambda: False,
    ) -> None:
        start = len(decoder.token_ids)

        async def read(outputs: RemoteStream[TokenOutput]) -> None:
            while not done() and await outputs.forward(push) and not decoder.finished:
                await sink.drain()

        def prepare_to_resume() -> bool:
            # The decoder stays, with any half character or half stop string that it holds.
            request.generated = decoder.token_ids[start:].tobytes()
            return True

        preparation = Preparation(self._helpers, request, choice.attachments)
        await self._migrator.run(request, _OUTPUTS, read, prepare_to_resume, begun=start > 0, preparation=preparation)


def _note_prompt(tokens: int) -> None:
    if observation := current.get():
        observation.prompt_tokens = tokens
