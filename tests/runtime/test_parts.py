"""A large call is the same bytes on the wire as a plain one, and keeps its place among the others."""

import asyncio
import random

import pytest

from commutator.protocol.messages import MediaFile, Sampling, Stopping, TextRequest, TokenRequest
from commutator.runtime.parts import LARGE_BYTES, encode_in_parts
from commutator.runtime.wire import Call, CallerFrame, encode
from tests.runtime.test_tls import ANY, ask, runtime_with, serve
from tests.support.certificates import OURS, issue

LARGE, OTHER = (random.Random(seed).randbytes(3 * LARGE_BYTES + seed) for seed in (1, 2))
FILES = tuple(MediaFile("image", b"digest", content) for content in (LARGE, b"small", OTHER))


@pytest.mark.parametrize(
    ("request_", "uncopied"),
    [
        (TextRequest("id", b"{}", "chat"), []),
        (TextRequest("id", LARGE, "chat", list(range(1000))), [LARGE]),
        (TokenRequest("id", OTHER, Stopping(5, 0, (1, 2)), Sampling(), files=FILES), [OTHER, LARGE, OTHER]),
    ],
)
def test_parts_make_the_plain_frame_and_copy_nothing_large(request_, uncopied):
    parts = encode_in_parts(CallerFrame([Call(7, "generate", encode_in_parts(request_), True)]))
    assert b"".join(parts) == encode(CallerFrame([Call(7, "generate", encode(request_), True)]))
    assert [id(part) for part in parts if len(part) >= LARGE_BYTES] == list(map(id, uncopied))


@pytest.mark.parametrize("encrypted", [False, True])
async def test_calls_and_cancels_may_follow_a_large_call_that_has_not_left_yet(tmp_path, encrypted):
    variables = issue(tmp_path / "ours", OURS) if encrypted else {}
    async with runtime_with(variables) as server, runtime_with(variables) as caller:
        connection = await caller.connect(await serve(server))
        first = connection.call("echo", b"batched", ANY, batched=True)
        second = connection.call("echo", LARGE, ANY, large=True)
        connection.call("echo", LARGE, ANY, large=True).close()
        third = connection.call("echo", [OTHER, LARGE], ANY, large=True)
        answers = await asyncio.gather(ask(connection, b"last"), *map(anext, (first, second, third)))
        assert answers == [[b"last"], b"batched", LARGE, [OTHER, LARGE]]
