import pytest
from msgspec.structs import replace

from commutator.engines.common.resume import PromptEngine
from commutator.protocol.errors import RequestError
from commutator.protocol.messages import TokenOutput, unpack_tokens
from tests.support.engines import request_for, tokens_of


class Counting(PromptEngine):
    async def complete(self, request):
        self.request = request
        start = unpack_tokens(request.prompt)[-1] + 1
        tokens = list(range(start, start + request.stopping.max_tokens))
        yield TokenOutput(tokens[:3])
        yield TokenOutput(tokens[3:], "length")


async def test_earlier_tokens_join_the_prompt_and_count_against_the_limits():
    engine = Counting()
    assert await tokens_of(engine, request_for([0], 6, generated=[1, 2], stopping={"min_tokens": 5})) == [3, 4, 5, 6]
    assert (engine.request.prompt_length, engine.request.stopping.min_tokens) == (3, 3)


async def test_structured_output_is_made_again_from_its_start():
    engine = Counting()
    assert await tokens_of(engine, replace(request_for([0], 6, generated=[1, 2, 3, 4]), json_schema="{}")) == [5, 6]
    assert engine.request.prompt_length == 1
    with pytest.raises(RequestError, match="differently"):
        await tokens_of(engine, replace(request_for([0], 6, generated=[1, 9]), json_schema="{}"))
