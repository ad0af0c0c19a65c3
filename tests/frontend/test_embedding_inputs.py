import struct

import pytest

from commutator.protocol.messages import TokenOutput, unpack_tokens
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.models import write_framing_folder

FIX = "check_embedding_ctx_length=False"
CLS, SEP = 257, 258


async def embedder(stack, folder):
    engine = ScriptedEngine(TokenOutput([], "stop", embedding=struct.pack("<2f", 0.6, 0.8)))
    engine.tasks = ("embeddings",)
    await stack.add_worker(spec_for("test", folder), engine)

    async def embed(given, **options):
        response = await stack.http.post("/v1/embeddings", json={"input": given, **options})
        return response, [unpack_tokens(request.prompt).tolist() for request in engine.requests]

    return embed


@pytest.fixture
async def embed(stack, tmp_path):
    return await embedder(stack, write_framing_folder(tmp_path / "m", max_position_embeddings=8))


async def test_ids_beyond_the_vocabulary_are_refused_with_the_fix(embed):
    response, sent = await embed([[CLS, 1, SEP], [9906, 1917]])
    assert (response.status_code, sent) == (400, [])
    assert FIX in response.json()["error"]["message"]


@pytest.mark.parametrize("ids", [[1, 2], [CLS, 1], [1, SEP]])
async def test_ids_without_the_special_tokens_are_embedded_with_a_warning(embed, caplog, ids):
    for _ in range(2):
        response, sent = await embed([ids])
        assert (response.status_code, sent[-1]) == (200, ids)
        assert FIX in response.headers["x-commutator-warning"]
    assert caplog.text.count(FIX) == 1


async def test_the_models_own_ids_pass_in_silence(embed, caplog):
    response, sent = await embed([[CLS, 97, SEP], "a"])
    assert (sent, "x-commutator-warning" in response.headers, FIX in caplog.text) == (
        [[CLS, 97, SEP]] * 2,
        False,
        False,
    )


async def test_a_tokenizer_that_adds_nothing_gives_no_cause_for_a_warning(stack, tiny):
    response, sent = await (await embedder(stack, tiny))([1, 2, 3], truncate_prompt_tokens=2)
    assert (sent, "x-commutator-warning" in response.headers) == ([[1, 2]], False)


@pytest.mark.parametrize(
    ("given", "limit", "side", "expected"),
    [
        ("abcdefgh", 4, None, [CLS, *b"ab", SEP]),
        ("abcdefgh", 4, "left", [CLS, *b"gh", SEP]),
        ("abcdefgh", -1, "right", [CLS, *b"abcdef", SEP]),
        ("abcdefgh", 512, None, [CLS, *b"abcdef", SEP]),
        ("ab", 5, None, [CLS, *b"ab", SEP]),
        pytest.param("a" + "x" * 2000 + "z", 4, None, [CLS, *b"ax", SEP], id="very long"),
        pytest.param("a" + "x" * 2000 + "z", 4, "left", [CLS, *b"xz", SEP], id="very long, left"),
        ([CLS, 1, 2, 3, SEP], 3, None, [CLS, 1, SEP]),
        ([1, 2, 3, 4], 3, None, [1, 2, 3]),
    ],
)
async def test_a_cut_keeps_the_special_tokens(embed, given, limit, side, expected):
    response, sent = await embed(given, truncate_prompt_tokens=limit, truncation_side=side)
    assert (sent, response.json()["usage"]["prompt_tokens"]) == ([expected], len(expected))


async def test_nothing_is_cut_unasked_or_down_to_no_text(embed):
    for limit, cause in [(None, "context length is 8"), (2, "at least 3"), (0, "at least 3"), (-2, "is not valid")]:
        response, sent = await embed("abcdefg", truncate_prompt_tokens=limit)
        assert (response.status_code, sent) == (400, [])
        assert cause in response.json()["error"]["message"]
