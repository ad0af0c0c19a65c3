"""Resumes a request on an engine that knows only prompts."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing

from msgspec.structs import replace

from commutator.protocol.engine import TokenEngine
from commutator.protocol.errors import Fault, RequestError
from commutator.protocol.messages import TokenOutput, TokenRequest, unpack_tokens


class PromptEngine(TokenEngine):
    @abstractmethod
    def complete(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        """Answers a request that has nothing in `generated`."""

    def generate(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        if not request.generated:
            return self.complete(request)
        if request.prefill_only:
            return self.complete(
                replace(request, generated=b"") if request.json_schema else request.after(request.generated)
            )
        return self._replay(request) if request.json_schema else self._continue(request)

    async def _continue(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        async with aclosing(self.complete(request.after(request.generated))) as outputs:
            async for output in outputs:
                if output.cached_tokens:
                    output.cached_tokens = min(output.cached_tokens, request.prompt_length)
                yield output

    async def _replay(self, request: TokenRequest) -> AsyncGenerator[TokenOutput, None]:
        """The engine would start its grammar afresh after a longer prompt. So the answer is made again, by its seed."""
        seen = unpack_tokens(request.generated).tolist()
        async with aclosing(self.complete(replace(request, generated=b""))) as outputs:
            async for output in outputs:
                repeated = min(len(seen), len(output.token_ids))
                if output.token_ids[:repeated] != seen[:repeated]:
                    break
                del seen[:repeated], output.token_ids[:repeated]
                output.logprobs = output.logprobs and output.logprobs[repeated:]
                if seen:
                    # An output that has no tokens left still goes out, since it shows that the engine is working.
                    output.finish_reason = None
                yield output
        if seen:
            raise RequestError(
                Fault.UNAVAILABLE, "The worker was lost, and the next one began this JSON differently. Try again."
            )
