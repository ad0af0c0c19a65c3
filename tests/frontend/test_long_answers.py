"""A long answer leaves in pieces, and the client cannot tell."""

import asyncio
import json
import random
import re
import socket
import ssl
import threading
from contextlib import asynccontextmanager

import pytest
import uvloop

from commutator.frontend.http.paced_transport import PIECE_BYTES, PacedTransport
from commutator.runtime.offload import HUGE_BYTES, INLINE_BYTES, offload
from tests.support.engines import spec_for
from tests.support.servers import write_certificates
from tests.support.stack import open_stack
from tests.support.waiting import until

# This is more than the sockets' buffers hold.
LONG = random.Random(0).randbytes(4_000_000).hex()
LIVE = b"GET /live HTTP/1.1\r\nconnection: close\r\n\r\n"


def asking(*, stream, version=b"1.1"):
    body = json.dumps({"input": "one two", "metadata": {"a": LONG}, "stream": stream}).encode()
    return b"POST /v1/responses HTTP/%b\r\ncontent-length: %d\r\n\r\n%b" % (version, len(body), body)


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return lambda test: request.param(asyncio.wait_for(test, 60))


@pytest.fixture(params=["http", "https"])
def connected(request, tmp_path):
    ca, cert, key = map(str, write_certificates(tmp_path))
    secure = request.param == "https"

    @asynccontextmanager
    async def connect():
        async with open_stack(**({"tls_certificate": cert, "tls_key": key} if secure else {})) as stack:
            await stack.add_worker(spec_for("echo_full", None, "--delay-ms", 0))
            tls = ssl.create_default_context(cafile=ca) if secure else None
            reader, writer = await asyncio.open_connection("127.0.0.1", int(stack.url.rpartition(":")[2]), ssl=tls)
            try:
                yield stack, reader, writer
            finally:
                writer.transport.abort()

    return connect


async def read_body(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200")
    if length := re.search(rb"content-length: (\d+)", head):
        return await reader.readexactly(int(length[1]))
    if b"chunked" not in head:
        return await reader.read()
    chunks = []
    while not chunks or chunks[-1]:
        chunks.append(await reader.readexactly(int(await reader.readline(), 16)))
        assert await reader.readline() == b"\r\n"
    return b"".join(chunks)


def check(body, stream):
    if stream:
        events = [json.loads(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: ")]
        assert [one["sequence_number"] for one in events] == list(range(len(events)))
        responses = [one["response"] for one in events if "response" in one]
    else:
        responses = [json.loads(body)]
    assert [one["metadata"]["a"] == LONG for one in responses] == [True] * (3 if stream else 1)
    assert responses[-1]["output"][0]["content"][0]["text"] == "one two"


@pytest.mark.parametrize("stream", [False, True])
def test_it_comes_whole_before_the_next_answer(run, connected, stream):
    async def test():
        async with connected() as (_, reader, writer):
            writer.write(asking(stream=stream) + LIVE)
            check(await read_body(reader), stream)
            assert await read_body(reader)
            assert await reader.read() == b""

    run(test())


@pytest.mark.parametrize("stream", [False, True])
def test_it_comes_whole_before_the_connection_closes(run, connected, stream):
    async def test():
        async with connected() as (_, reader, writer):
            writer.write(asking(stream=stream, version=b"1.0"))
            # The client is slow to start reading.
            await asyncio.sleep(0.4)
            check(await read_body(reader), stream)
            assert await reader.read() == b""

    run(test())


@pytest.mark.parametrize("connected", ["http"], indirect=True)
def test_it_comes_whole_to_a_client_that_has_closed_its_own_half(run, connected):
    async def test():
        async with connected() as (_, reader, writer):
            writer.write(asking(stream=False))
            await reader.readuntil(b"\r\n\r\n")
            writer.write_eof()
            check(await reader.read(), stream=False)

    run(test())


async def test_the_last_token_does_not_wait_for_other_large_requests(stack):
    await stack.add_worker(spec_for("echo_full", None, "--delay-ms", 50))
    body = {"input": "a b c d e f", "metadata": {"a": LONG}, "stream": True}
    free, others, received = threading.Event(), [], bytearray()
    try:
        async with asyncio.timeout(30), stack.http.stream("POST", "/v1/responses", json=body) as response:
            others = [asyncio.create_task(offload(size, free.wait)) for size in (INLINE_BYTES, HUGE_BYTES)]
            async for piece in response.aiter_bytes():
                received += piece
                if b"response.output_text.done" in received[-100_000:]:
                    free.set()
    finally:
        free.set()
        await asyncio.gather(*others)
    assert b"event: response.completed" in received


def test_a_client_may_leave_in_the_middle(run, connected, caplog):
    async def test():
        async with connected() as (stack, reader, writer):
            writer.write(asking(stream=True))
            await reader.readexactly(PIECE_BYTES)
            writer.transport.abort()
            await until(lambda: not stack.monitor.requests.live)

    run(test())
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


async def test_the_transport_gets_no_more_while_it_is_full():
    class Sender(asyncio.Protocol):
        def pause_writing(self):
            paced.pause_writing()

        def resume_writing(self):
            paced.resume_writing()

    ours, theirs = socket.socketpair()
    loop, caught_up, content = asyncio.get_running_loop(), asyncio.Event(), LONG.encode()
    transport, _ = await loop.create_connection(Sender, sock=ours)
    paced = PacedTransport(transport, caught_up.set)
    with theirs:
        theirs.setblocking(False)
        paced.write(content)
        paced.write(b"end")
        # A connection that looked empty could be closed to make room for another.
        assert paced.get_write_buffer_size() == len(content) + 3
        received = bytearray()
        while len(received) < len(content) + 3:
            assert transport.get_write_buffer_size() <= 2 * PIECE_BYTES
            received += await loop.sock_recv(theirs, 1 << 16)
            await asyncio.sleep(0)
        await caught_up.wait()
        assert received == content + b"end"
        assert not paced.behind
        paced.close()
