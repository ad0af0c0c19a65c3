import asyncio
import json

import pytest

from commutator.frontend.local.batch import BatchJob
from commutator.protocol.errors import Fault, RequestError, SetupError
from tests.support.engines import ScriptedEngine, spec_for
from tests.support.models import write_tiny_folder
from tests.support.waiting import until


@pytest.fixture
def run_batch(stack, tmp_path):
    async def run(content):
        (tmp_path / "in.jsonl").write_bytes(content)
        status = await BatchJob(tmp_path / "in.jsonl").run(stack.catalog, "m")
        return status, [json.loads(line) for line in (tmp_path / "output.jsonl").read_bytes().splitlines()]

    return run


@pytest.fixture
async def echo(stack, tmp_path):
    """With no template, the answer is the line's own text."""
    await stack.add_worker(spec_for("echo_core", write_tiny_folder(tmp_path / "m", template=None), "--delay-ms", 1))


async def test_results_keep_the_input_order_though_later_lines_end_first(echo, run_batch):
    texts = ["x" * length for length in range(60, 0, -1)]
    status, results = await run_batch("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    assert status == 0
    assert [(r["text"], r["response"], r["tokens_in"], r["tokens_out"]) for r in results] == [
        (text, text, len(text), len(text)) for text in texts
    ]


async def test_lines_run_concurrently_and_an_interruption_stops_them(stack, tiny, run_batch):
    engine = ScriptedEngine(...)
    await stack.add_worker(spec_for("test", tiny), engine)
    batch = asyncio.create_task(run_batch(b'{"text": "a"}\n' * 50))
    await until(lambda: engine.active == 50)
    batch.cancel()
    await asyncio.wait([batch])
    await until(lambda: engine.active == 0)


async def test_bad_lines_are_reported_by_number_and_the_rest_are_kept(echo, run_batch, capsys):
    lines = [
        b'{"text": "a"}',
        b"{oops",
        b"",
        b'{"prompt": "b"}',
        b'{"text": "\xe9"}',
        b'{"text": "%s"}' % (b"x" * 2000),
    ]
    status, results = await run_batch(b"\n".join([*lines, b'{"text": "abc", "max_tokens": 2, "id": 7}']))
    assert status == 1
    assert [(r["line"], r["response"], r["finish_reason"]) for r in results] == [(1, "a", "stop"), (7, "ab", "length")]
    errors = capsys.readouterr().err
    for expected in ("2: It is not valid JSON", "4: It must be", "5: It is not valid UTF-8", "6: The prompt has 2000"):
        assert f"line {expected}" in errors


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
async def test_files_as_windows_saves_them(echo, run_batch, encoding):
    status, results = await run_batch('{"text": "é\u2028"}\r\n\r\n {"text": "b"}'.encode(encoding))
    assert (status, [result["response"] for result in results]) == (0, ["é\u2028", "b"])


async def test_a_line_waits_however_long_the_workers_are_busy(stack, tiny, run_batch, monkeypatch):
    monkeypatch.setattr("commutator.frontend.local.batch._RETRY_PAUSE_S", 0.01)
    engine = ScriptedEngine(RequestError(Fault.OVERLOADED, "busy"))
    await stack.add_worker(spec_for("test", tiny), engine)
    batch = asyncio.create_task(run_batch(b'{"text": "a"}'))
    await until(lambda: len(engine.requests) > 10)
    engine.script = [b"whole"]
    status, results = await batch
    assert (status, results[0]["response"]) == (0, "whole")


async def test_an_interruption_keeps_answers_that_were_waiting_for_an_earlier_line(stack, tiny, run_batch, tmp_path):
    await stack.add_worker(spec_for("sim", tiny, "--speedup", 0.5))
    batch = asyncio.create_task(run_batch(b'{"text": "long"}\n' + b'{"text": "a", "max_tokens": 1}\n' * 5))
    (load,) = stack.router().loads.values()
    await until(lambda: (load.last_choice, load.requests) == (6, 1))
    batch.cancel()
    await asyncio.wait([batch])
    kept = (tmp_path / "output.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in kept] == [2, 3, 4, 5, 6]


def test_an_earlier_output_is_left_alone(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "a"}')
    (tmp_path / "output.jsonl").write_text("earlier")
    with pytest.raises(SetupError, match=r"output\.jsonl exists"):
        BatchJob(tmp_path / "in.jsonl")
    assert (tmp_path / "output.jsonl").read_text() == "earlier"


async def test_lines_may_hold_messages_or_openais_batch_format(stack, tiny, run_batch):
    await stack.add_worker(spec_for("test", tiny), ScriptedEngine(b"ok"))
    chat = {"model": "elsewhere", "messages": [{"role": "user", "content": "hi"}]}
    lines = [
        {"custom_id": "a", **chat},
        {"custom_id": "b", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "c", "method": "POST", "url": "/v1/completions", "body": {"prompt": "x", "temperature": 9}},
        {"custom_id": "d", "method": "POST", "url": "/v1/responses", "body": {"input": "x"}},
    ]
    status, (a, b, c, d) = await run_batch("\r\n\r\n".join(map(json.dumps, lines)).encode("utf-16"))
    assert (status, [line["custom_id"] for line in (a, b, c, d)]) == (1, list("abcd"))
    assert a["response"] == b["response"]["body"]["choices"][0]["message"]["content"] == "ok"
    assert (c["response"]["status_code"], c["response"]["body"]["error"]["param"]) == (400, "temperature")
    assert d["response"]["body"]["output"][0]["content"][0]["text"] == "ok"
