"""A request can be followed from its response to the log."""

import asyncio
import logging
import os

import pytest

from commutator.engines.python.function import TextFunctionEngine
from commutator.protocol.errors import Fault, RequestError, engine_lost
from commutator.protocol.messages import TokenOutput
from commutator.telemetry.logs import Table, set_up_logging
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.stack import HELLO, open_stack
from tests.support.waiting import until

CHAT, BODY = "/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "commutator")

    async def wait(count=1):
        def found():
            tables = [one.table for one in caplog.records if one.name == "commutator.requests"]
            return [dict(zip(table.fields, row, strict=True)) for table in tables for row in table.rows]

        await until(lambda: len(found()) >= count)
        return found()

    return wait


@pytest.mark.parametrize("stream", [False, True])
async def test_one_line_tells_a_requests_story(stack, tiny, lines, stream):
    await stack.add_worker(
        spec_for("test", tiny), ScriptedEngine(TokenOutput([97], cached_tokens=16), engine_lost("Gone."))
    )
    response = await stack.http.post(CHAT, json={**BODY, "stream": stream}, headers={"X-Request-Id": "mine-1"})
    (line,) = await lines()
    assert response.headers["x-request-id"] == "mine-1"
    assert f'"id":"{line["request_id"]}"' in response.text
    expected = {"client_request_id": "mine-1", "status": 200, "outcome": "ok", "model": "m", "queue_ms": 0}
    expected |= {"worker": response.headers["x-commutator-worker"], "cached_tokens": 16, "migrations": 1}
    assert line.items() >= (expected | {"finish_reason": "length", "output_tokens": 2}).items()


async def test_every_error_has_an_id_and_a_line_and_names_any_worker_that_was_tried(tiny, lines):
    async with open_stack(api_key="none") as stack:
        await stack.add_worker(spec_for("test", tiny), ScriptedEngine(RequestError(Fault.INTERNAL, "a secret")))
        key = {"authorization": "Bearer none"}
        responses = [
            await stack.http.post(CHAT, json=BODY),
            await stack.http.post("/v1/secret", json=BODY, headers=key),
            await stack.http.get(CHAT, headers=key),
            await stack.http.post(CHAT, content=b"{", headers=key),
            await stack.http.post(CHAT, json={**BODY, "model": "secret"}, headers=key),
            await stack.http.post("/v1/messages", json=BODY, headers=key),
        ]
        logged = await lines(6)
    assert [one.status_code for one in responses] == [401, 404, 405, 400, 404, 500]
    assert [
        (one.headers["x-request-id"], one.status_code, one.headers.get("x-commutator-worker")) for one in responses
    ] == [(line["request_id"], line["status"], line["worker"]) for line in logged]
    assert logged[-1]["worker"]
    assert responses[-1].headers["request-id"] == logged[-1]["request_id"]
    assert "secret" not in str(logged)


@pytest.mark.parametrize("sent", ["two words", "x" * 513, "caf\xe9", "a\tb"])
async def test_an_id_that_is_not_plain_is_replaced(stack, sent):
    response = await stack.http.post(CHAT, json=BODY, headers={"x-request-id": sent.encode("latin-1")})
    assert response.headers["x-request-id"].startswith("chatcmpl-")


async def test_a_client_that_leaves_the_queue_is_logged_with_its_wait(stack, tiny, lines):
    await stack.add_worker(spec_for("sim", tiny, "--max-sequences", 1))
    async with await stack.chat(stream=True):
        queued = asyncio.create_task(stack.chat())
        await until(lambda: stack.router().queue)
        await asyncio.sleep(0.01)
        queued.cancel()
        (line,) = await lines()
    assert (line["status"], line["outcome"], line["worker"], line["queue_ms"] > 0) == (499, "cancelled", None, True)


async def test_workers_are_logged_as_they_join_and_leave(stack, lines, caplog):
    worker = await stack.add_worker(spec_for("echo_full"))
    (instance,) = stack.cluster.members
    worker.cancel()
    await until(lambda: f"Worker {instance:x} of 'm' left." in caplog.text)
    assert f"Worker {instance:x} of 'm' joined from 127.0.0.1:" in caplog.text


async def test_ids_do_not_come_from_a_generator_that_can_be_predicted(stack, monkeypatch):
    await stack.add_worker(spec_for("echo_full"))
    monkeypatch.setattr("secrets.token_bytes", bytes)
    assert (await stack.chat()).id == "chatcmpl-" + "0" * 24


@pytest.mark.parametrize(
    "path", [f"{CHAT}/", "/v1//chat/completions", "/v1/messages/", "/v1/models/", "/v1/models/m/", "/health/"]
)
async def test_a_stray_slash_is_ignored_on_every_route(stack, path):
    await stack.add_worker(spec_for("echo_full"))
    posts = "chat" in path or "messages" in path
    assert (await stack.http.request("POST" if posts else "GET", path, json=BODY if posts else None)).status_code == 200


@pytest.mark.parametrize("reported", [{"completion_tokens_details": {"reasoning_tokens": 7}}, {"reasoning_tokens": 7}])
async def test_an_upstreams_reasoning_tokens_are_passed_on(stack, reported):
    async def handler(request):
        yield {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}
        yield {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 9, **reported}}

    await stack.add_worker(spec_for("pystr"), TextFunctionEngine(handler))
    assert (await stack.chat()).usage.completion_tokens_details.reasoning_tokens == 7
    assert (await stack.client.responses.create(model="m", input="a")).usage.output_tokens_details.reasoning_tokens == 7


def test_a_log_that_nobody_reads_loses_lines_and_stops_nothing(monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as reader, os.fdopen(writing, "w") as writer:
        monkeypatch.setattr("sys.stderr", writer)
        monkeypatch.setattr("commutator.telemetry.logs._STALL_S", 0.01)
        set_up_logging("unread")
        log = logging.getLogger("unread")
        for _ in range(10_000):
            log.info("x" * 200)
        os.read(reading, 1 << 20)
        log.info("again")
        assert reader.readline().endswith("again\n")


def test_a_table_is_written_whole_as_a_line_for_each_row(capsys):
    set_up_logging("tabled")
    rows = [("x" * size, None, "100%") for size in (1, 3000, 3000, 9000, 1)]
    logging.getLogger("tabled").info("Ended.", extra={"table": Table(("a", "b", "c"), rows)})
    assert [line[9:] for line in capsys.readouterr().err.splitlines()] == [f"Ended. a={row[0]} c=100%" for row in rows]
