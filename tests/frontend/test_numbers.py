"""Numbers and booleans are accepted as data frames and spreadsheets write them."""

import json

import pytest

from commutator.frontend.local.batch import BatchJob
from commutator.protocol.errors import RequestError
from commutator.protocol.openai import ChatRequest, CompletionRequest, EmbeddingRequest
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.stack import HELLO

LIMITS = [
    ("/v1/chat/completions", {"messages": HELLO}, "max_tokens"),
    ("/v1/chat/completions", {"messages": HELLO}, "max_completion_tokens"),
    ("/v1/completions", {"prompt": "a"}, "max_tokens"),
    ("/v1/messages", {"messages": HELLO}, "max_tokens"),
    ("/v1/responses", {"input": "a"}, "max_output_tokens"),
]


@pytest.mark.parametrize(("path", "body", "name"), LIMITS)
async def test_every_api_takes_a_whole_number_however_it_is_written(stack, tiny, path, body, name):
    await stack.add_worker(spec_for("test", tiny), engine := ScriptedEngine(b"ok"))
    for value in (200.0, "200", "200.0"):
        assert (await stack.http.post(path, json={**body, name: value, "temperature": "0.5"})).status_code == 200
        assert (engine.requests[-1].stopping.max_tokens, engine.requests[-1].sampling.temperature) == (200, 0.5)
    for value in (200.5, "abc", "", True, 1e300):
        response = await stack.http.post(path, json={**body, name: value})
        assert response.status_code == 400
        assert f"`{name}` is not valid: Expected `int" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "sent", "clean"),
    [
        (
            ChatRequest,
            {"n": 2.0, "seed": "7", "top_p": "0.5", "stream": "False", "stream_options": {"include_usage": "TRUE"}},
            {"n": 2, "seed": 7, "top_p": 0.5, "stream": False, "stream_options": {"include_usage": True}},
        ),
        (
            ChatRequest,
            {"stop_token_ids": [1.0, 2], "logit_bias": {"5": "-1.5"}, "nvext": {"min_tokens": 3.0, "other": 4.0}},
            {"stop_token_ids": [1, 2], "logit_bias": {"5": -1.5}, "nvext": {"min_tokens": 3, "other": 4.0}},
        ),
        (CompletionRequest, {"prompt": [[1.0, 2.0]], "logprobs": 2.0}, {"prompt": [[1, 2]], "logprobs": 2}),
        (CompletionRequest, {"prompt": ["1", "null"], "top_k": 2.0}, {"prompt": ["1", "null"], "top_k": 2}),
        (EmbeddingRequest, {"input": [1.0, 2.0], "dimensions": 8.0}, {"input": [1, 2], "dimensions": 8}),
    ],
)
def test_the_body_for_a_text_engine_has_clean_values_and_is_otherwise_unchanged(kind, sent, clean):
    rest = {"messages": [{"role": "user", "content": "1.0"}], "stop": "200", "model": "7", "unknown": ["3", 4.0]}
    assert json.dumps(kind.parse(sent | rest).body) == json.dumps(clean | rest)


@pytest.mark.parametrize("value", ["nan", "inf", "0,5"])
def test_text_that_is_no_usable_number_is_refused(value):
    with pytest.raises(RequestError, match="`temperature` is not valid"):
        ChatRequest.parse({"messages": HELLO, "temperature": value})


async def test_each_form_of_batch_line_takes_them(stack, tiny, tmp_path):
    await stack.add_worker(spec_for("test", tiny), engine := ScriptedEngine(b"ok"))
    options = {"max_tokens": 200.0, "temperature": "0.5", "ignore_eos": "true", "n": "1", "seed": float("nan")}
    lines = [{"text": "a", **options}, {"messages": HELLO, **options}, {"body": {"messages": HELLO, **options}}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert await BatchJob(tmp_path / "in.jsonl").run(stack.catalog, "m") == 0
    assert [(one.stopping.max_tokens, one.sampling.temperature) for one in engine.requests] == [(200, 0.5)] * 3
