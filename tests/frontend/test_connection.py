"""What depends on uvicorn's insides, over raw sockets."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from tests.support.engines import ScriptedEngine, spec_for
from tests.support.waiting import until


def request(path="/v1/completions", **body):
    content = json.dumps({"prompt": "a", **body}).encode()
    return b"POST %b HTTP/1.1\r\nhost: test\r\ncontent-length: %d\r\n\r\n" % (path.encode(), len(content)), content


@asynccontextmanager
async def connected(stack):
    reader, writer = await asyncio.open_connection("127.0.0.1", int(stack.url.rpartition(":")[2]))
    try:
        yield reader, writer
    finally:
        writer.close()
        await writer.wait_closed()


@pytest.mark.parametrize(
    "parts", [request(padding="x" * 100_000), (b"".join(request() * 2),)], ids=["large", "pipelined"]
)
async def test_a_client_that_leaves_is_noticed(stack, tiny, caplog, parts):
    await stack.add_worker(spec_for("test", tiny), engine := ScriptedEngine(...))
    async with connected(stack) as (_, writer):
        for part in parts:
            writer.write(part)
            await until(lambda: stack.catalog.observer.live)
        await until(lambda: engine.active)
    await until(lambda: not engine.active and not stack.catalog.observer.live)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_pipelined_answers_come_whole_and_in_order(stack, tiny):
    await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"x", b"y", b"z"))
    async with connected(stack) as (reader, writer):
        writer.write(b"".join([*request(stream=True), *request(max_tokens=2), *request(stream=True, max_tokens=1)]))
        first, rest = [await reader.readuntil(b"\r\n0\r\n\r\n") for _ in range(2)]
    assert first.startswith(b"HTTP/1.1 200 OK\r\n")
    assert (first.count(b'"text":"'), rest.count(b"HTTP/1.1 200 OK"), rest.count(b'"text":"xy"')) == (4, 2, 1)


async def test_a_connection_outlives_a_refusal_that_came_before_its_body(stack, monkeypatch):
    async with connected(stack) as (reader, writer):
        head, body = request("/nowhere")
        writer.write(head)
        await reader.readuntil(b"}}")
        monkeypatch.setattr("commutator.frontend.http.connection.HEAD_TIMEOUT_S", 0.05)
        writer.write(body)
        await asyncio.sleep(0.2)
        writer.write(b"GET /live HTTP/1.1\r\nhost: test\r\n\r\n")
        assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
