"""The pipeline for engines that take token ids: render, tokenize, route, detokenize."""


import msgspec

from commutator.pipeline.generation import Delta, Deltas, Generation, Pipeline, Usage, merge
from commutator.pipeline.pool import WorkerPool
from commutator.pipeline.postprocess import ChoiceDecoder
from commutator.pipeline.preprocess import Preprocessor
from commutator.protocol.messages import TokenOutput, TokenRequest
from commutator.protocol.openai import ChatRequest, CompletionRequest, GenerationRequest

_OUTPUTS = msgspec.msgpack.Decoder(TokenOutput)


class TokenPipeline(Pipeline):
    def __init__(self, preprocessor: Preprocessor, pool: WorkerPool) -> None:
        self._preprocessor = preprocessor
        self._pool = pool
        self.can_chat = preprocessor.template is not None

    async def chat(self, request: ChatRequest, request_id: str) -> Generation:
        return self._start(request, [await self._preprocessor.chat_prompt(request)], request_id)

    async def complete(self, request: CompletionRequest, request_id: str) -> Generation:
        return self._start(request, await self._preprocessor.completion_prompts(request), request_id)

    def _start(self, request: GenerationRequest, prompts: list[bytes], request_id: str) -> Generation:
        usage = Usage()
        streams: list[Deltas] = []
        for number, prompt in enumerate(prompts):
            choices = self._preprocessor.token_requests(request, prompt, f"{request_id}-{number}")
            usage.prompt_tokens += choices[0].prompt_length
            for choice in choices:
                streams.append(self._decode(choice, len(streams), usage, counts_prompt=choice is choices[0]))
        return Generation(streams[0] if len(streams) == 1 else merge(streams), usage, len(streams))

    async def _decode(self, request: TokenRequest, index: int, usage: Usage, *, counts_prompt: bool) -> Deltas:
        decoder = ChoiceDecoder(index, request.stopping, self._preprocessor.tokenizer.vocabulary)
        ready: list[Delta] = []
        async with self._pool.call(request, _OUTPUTS) as outputs:
            async for output in outputs:
                if output.cached_tokens and counts_prompt:
                    usage.cached_tokens += output.cached_tokens
                delta = decoder.push(output)
                if delta.finish_reason:
                    break
                if delta.text or delta.logprobs:
                    ready.append(delta)
                if ready and not outputs.backlog:
                    yield ready
                    ready = []
            else:
                delta = decoder.push(TokenOutput([], "stop"))
        # The worker's stream is closed by now, so a slow reader of this last delta keeps no engine busy.
        usage.completion_tokens += decoder.tokens
        yield [*ready, delta]
