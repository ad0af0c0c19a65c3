"""A real frontend has more clients than its limit of open files allows."""

import http.client
import json
import select
from contextlib import ExitStack, closing
from urllib.parse import urlparse

import pytest

from tests.support.waiting import wait_for

OPEN_FILES = 128
LIMITED = ("sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh")
ENDLESS = """
import asyncio

async def generate(request):
    yield {"token_ids": [97]}
    await asyncio.Event().wait()
"""


@pytest.fixture
def frontend(start):
    return start("run", "in=http", "out=dyn", "--http-port", 0, prefix=LIMITED).ready()


@pytest.fixture
def connect(frontend):
    def connect():
        connection = http.client.HTTPConnection("127.0.0.1", urlparse(frontend.url).port, timeout=30)
        exits.enter_context(closing(connection)).connect()
        return connection

    with ExitStack() as exits:
        yield connect


def get(connection, path):
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, json.load(response)


def check_log(frontend):
    assert frontend.log.count(f"limit of {OPEN_FILES} open files") == 1
    assert "ulimit -n" in frontend.log
    assert "Too many open files" not in frontend.log


@pytest.mark.parametrize("used", [True, False], ids=["kept alive", "silent"])
def test_idle_connections_make_room_for_clients_and_workers(start, frontend, connect, used):
    regular, idle = connect(), []
    for _ in range(2 * OPEN_FILES):
        idle.append(connect())
        assert not used or get(idle[-1], "/live")[0] == 200
        assert get(regular, "/live")[0] == 200
    assert get(connect(), "/live")[0] == 200
    assert select.select([idle[0].sock, idle[-1].sock], [], [], 30)[0] == [idle[0].sock]

    start("run", "in=dyn://t.worker.generate", "out=echo_full").ready()
    wait_for(lambda: get(connect(), "/health")[0] == 200)
    check_log(frontend)


def test_streams_are_kept_and_further_requests_are_told_why_not(start, frontend, connect, tiny, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    start("run", "in=dyn://t.worker.generate", f"out=pytok:{tmp_path / 'endless.py'}", tiny.folder).ready()
    wait_for(frontend.workers)

    def ask():
        connection = connect()
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "stream": True}))
        return connection, connection.getresponse()

    asked = [ask() for _ in range(2 * OPEN_FILES)]
    streams = [connection for connection, response in asked if response.status == 200]
    refusal = asked[-1][1]
    assert OPEN_FILES // 2 < len(streams) < OPEN_FILES
    assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
    assert "open files" in json.load(refusal)["error"]["message"]
    assert get(connect(), "/live")[0] == get(connect(), "/health")[0] == 200
    assert not select.select([connection.sock for connection in streams], [], [], 0)[0]
    check_log(frontend)

    streams[0].close()
    wait_for(lambda: ask()[1].status == 200)
