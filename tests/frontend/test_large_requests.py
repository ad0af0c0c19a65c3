"""A large request is worked on in pieces, on threads. It gets the answer that a small one would, and gives back all."""

import asyncio
import base64
import gc
import gzip
import json
import random
import re
import sys
from contextlib import closing
from urllib.parse import quote

import pytest

from commutator.frontend import bodies, memory
from commutator.frontend.http import reading
from commutator.frontend.memory import MemoryBudget
from commutator.multimodal.data_url import data_url
from commutator.multimodal.fetch import Fetcher
from commutator.protocol.errors import RequestError
from tests.support.engines import spec_for
from tests.support.models import write_tiny_folder
from tests.support.stack import HELLO
from tests.support.waiting import until

CHAT = "/v1/chat/completions"
# The first makes a request large, and the second makes it huge.
PADDINGS = [[[n] for n in range(count)] for count in (10_000, 70_000)]
TOOLS = [{"type": "function", "name": "f", "parameters": {"enum": list(range(5000))}}]


def steady(value):
    if isinstance(value, dict):
        return {key: steady(one) for key, one in value.items() if key not in ("id", "created", "created_at")}
    return list(map(steady, value)) if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHAT, {"messages": HELLO, "n": "3", "max_tokens": 5}, 200),
        (CHAT, {"messages": [*HELLO, {"role": "nobody"}]}, 400),
        ("/v1/completions", {"prompt": [[5, 6], [7]], "echo": True, "stop_token_ids": [9] * 9000}, 200),
        ("/v1/completions", {"prompt": [5, "a"]}, 400),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 5}, 200),
        ("/v1/responses", {"input": "hello", "max_output_tokens": 5, "tools": TOOLS, "tool_choice": "none"}, 200),
        ("/tokenize", {"messages": HELLO, "return_token_strs": True}, 200),
        ("/detokenize", {"tokens": [70, 71] * 40_000}, 200),
    ],
)
async def test_padding_changes_no_answer(stack, tiny, path, body, status):
    await stack.add_worker(spec_for("echo_core", tiny, "--delay-ms", 0))
    settings = gc.get_threshold(), sys.getswitchinterval()
    plain, *padded = [await stack.http.post(path, json={**body, "padding": one}) for one in ([], *PADDINGS)]
    assert plain.status_code == status
    assert [steady(one.json()) for one in padded] == [steady(plain.json())] * 2
    await until(lambda: not bodies.DECODED.used and (gc.get_threshold(), sys.getswitchinterval()) == settings)


@pytest.mark.parametrize(
    ("encode", "headers"),
    [
        (str.encode, {}),
        (lambda text: text.encode("utf-16"), {}),
        (lambda text: text.encode("utf-8-sig"), {}),
        (lambda text: gzip.compress(text.encode()), {"content-encoding": "gzip"}),
    ],
)
async def test_a_text_engine_gets_a_long_text_as_it_was_sent(stack, encode, headers):
    await stack.add_worker(spec_for("echo_full", None, "--delay-ms", 0))
    text = 'a"\\\u00e9\u4e2d\U0001f642' * 200_000
    body = json.dumps({"messages": [{"role": "user", "content": text}]}, ensure_ascii=False)
    response = await stack.http.post(CHAT, content=encode(body), headers=headers)
    assert response.json()["choices"][0]["message"]["content"] == text


async def test_large_requests_wait_for_room_and_are_all_answered(stack, tiny, monkeypatch):
    monkeypatch.setattr(reading, "MAX_UNDECODED_BYTES", 0)
    monkeypatch.setattr(bodies.DECODED, "limit", 1)
    await stack.add_worker(spec_for("echo_core", tiny, "--delay-ms", 0))
    body = {"messages": HELLO, "padding": "a" * 3_000_000}
    responses = await asyncio.gather(*(stack.http.post(CHAT, json=body) for _ in range(5)))
    assert [one.status_code for one in responses] == [200] * 5


async def test_a_long_salt_still_keeps_caches_apart(stack, tiny):
    await stack.add_worker(spec_for("sim", tiny, "--speedup", 1000))

    async def cached(salt):
        body = {"prompt": list(range(5, 70)), "max_tokens": 1, "cache_salt": "s" * 5000 + salt}
        return (await stack.http.post("/v1/completions", json=body)).json()["usage"]["prompt_tokens_details"]

    assert [bool((await cached(salt))["cached_tokens"]) for salt in "aba"] == [False, False, True]


async def test_a_budget_serves_in_order_and_forgets_those_that_give_up(monkeypatch):
    budget = MemoryBudget(10)
    await budget.take(6)
    large, small = (asyncio.create_task(budget.take(size)) for size in (20, 1))
    await asyncio.sleep(0)
    assert budget.used == 6
    large.cancel()
    await small
    monkeypatch.setattr(memory, "MAX_WAIT_S", 0.01)
    with pytest.raises(RequestError, match="Try again later"):
        await budget.take(20)
    budget.give_back(7)
    await budget.take(20)
    assert budget.used == 20


@pytest.mark.parametrize("length", [400_000, 400_001, 400_002])
async def test_long_base64_in_each_form(length):
    content = random.Random(length).randbytes(length)
    plain, lines = base64.b64encode(content).decode(), base64.encodebytes(content).decode()
    assert data_url("image", content) == f"data:image/png;base64,{plain}"
    for text in (plain, lines, quote(lines, safe=""), base64.urlsafe_b64encode(content).decode().rstrip("=")):
        assert await Fetcher().fetch(f"data:;base64,{text}") == content


async def test_a_stalled_upload_holds_up_no_other(stack, monkeypatch):
    await stack.add_worker(spec_for("echo_full"))
    for name, value in (("MAX_UNDECODED_BYTES", 1000), ("ALWAYS_READ_BYTES", 1000), ("TURN_S", 0.05)):
        monkeypatch.setattr(reading, name, value)
    _, stalled = await asyncio.open_connection("127.0.0.1", int(stack.url.rpartition(":")[2]))
    with closing(stalled):
        stalled.write(b"POST %b HTTP/1.1\r\ncontent-length: 9000\r\n\r\n%b" % (CHAT.encode(), b" " * 5000))
        await until(lambda: reading._UNDECODED.size)
        async with asyncio.timeout(30):
            response = await stack.http.post(CHAT, json={"messages": HELLO, "padding": "x" * 2_000_000})
    assert response.status_code == 200
    await until(lambda: not (reading._UNDECODED.size or reading._UNDECODED.turn.used))


async def test_a_text_far_too_long_is_refused_early_but_can_still_be_counted(stack, tmp_path):
    folder = write_tiny_folder(tmp_path / "m", max_position_embeddings=8192)
    await stack.add_worker(spec_for("echo_core", folder, "--delay-ms", 0))
    body = {"messages": [{"role": "user", "content": "a" * 1_000_000}]}
    for path, sent in ((CHAT, body), ("/v1/completions", {"prompt": "a" * 1_000_000})):
        error = (await stack.http.post(path, json=sent)).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert 8192 < int(re.search(r"has at least (\d+) tokens", error["message"])[1]) < 200_000
    assert (await stack.http.post("/tokenize", json=body)).json()["count"] > 1_000_000
    assert (await stack.http.post("/v1/messages/count_tokens", json=body)).json()["input_tokens"] > 1_000_000


async def test_an_object_with_too_many_keys_is_refused(stack):
    response = await stack.http.post(CHAT, json={"messages": HELLO, "logit_bias": dict.fromkeys(range(510_000), 1)})
    assert response.status_code == 413
    assert "over 500,000 keys" in response.text
