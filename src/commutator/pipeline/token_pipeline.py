"""The pipeline for engines that take token ids: render, tokenize, route, detokenize."""

import asyncio

import msgspec

from commutator.pipeline.generation import Generation, Pipeline, Sink, Usage
from commutator.pipeline.migration import Migrator
from commutator.pipeline.postprocess import ChoiceDecoder
from commutator.pipeline.preprocess import Preprocessor
from commutator.protocol.errors import first_error_only
from commutator.protocol.messages import TokenOutput, TokenRequest
from commutator.protocol.openai import ChatRequest, CompletionRequest, GenerationRequest
from commutator.runtime.stream import RemoteStream

_OUTPUTS = msgspec.msgpack.Decoder(TokenOutput)


class TokenPipeline(Pipeline):
    def __init__(self, preprocessor: Preprocessor, migrator: Migrator) -> None:
        self._preprocessor = preprocessor
        self._migrator = migrator
        self.can_chat = preprocessor.template is not None

    async def chat(self, request: ChatRequest, request_id: str) -> Generation:
        return self._prepare(request, [await self._preprocessor.chat_prompt(request)], request_id)

    async def complete(self, request: CompletionRequest, request_id: str) -> Generation:
        return self._prepare(request, await self._preprocessor.completion_prompts(request), request_id)

    def _prepare(self, request: GenerationRequest, prompts: list[bytes], request_id: str) -> Generation:
        choices = [
            choice
            for number, prompt in enumerate(prompts)
            for choice in self._preprocessor.token_requests(request, prompt, f"{request_id}-{number}")
        ]

        async def run(sink: Sink) -> Usage:
            decoders = await self._run_choices(choices, sink)
            # A prompt counts once, however many choices it has.
            firsts = slice(None, None, request.n)
            return Usage(
                prompt_tokens=sum(choice.prompt_length for choice in choices[firsts]),
                completion_tokens=sum(len(decoder.token_ids) for decoder in decoders),
                cached_tokens=sum(decoder.cached_tokens or 0 for decoder in decoders[firsts]),
            )

        return Generation(len(choices), run)

    async def _run_choices(self, choices: list[TokenRequest], sink: Sink) -> list[ChoiceDecoder]:
        if len(choices) == 1:
            return [await self._run_choice(0, choices[0], sink)]
        with first_error_only():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._run_choice(*choice, sink)) for choice in enumerate(choices)]
        return [task.result() for task in tasks]

    async def _run_choice(self, index: int, request: TokenRequest, sink: Sink) -> ChoiceDecoder:
        decoder = ChoiceDecoder(index, request.stopping, self._preprocessor.tokenizer.vocabulary, sink)

        async def read(outputs: RemoteStream[TokenOutput]) -> None:
            while await outputs.forward(decoder.push) and not decoder.finished:
                await sink.drain()

        def prepare_to_resume() -> bool:
            # The decoder stays, with any half character or half stop string that it holds.
            request.generated = decoder.token_ids.tobytes()
            return True

        await self._migrator.run(request, _OUTPUTS, read, prepare_to_resume)
        if not decoder.finished:
            decoder.push(TokenOutput([], "stop"))
        return decoder
