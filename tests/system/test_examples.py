import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.servers import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(name, *arguments):
    return [sys.executable, EXAMPLES / name, *map(str, arguments)]


@contextmanager
def serving(environment, *arguments):
    with subprocess.Popen(command(*arguments), env=environment) as server:
        try:
            yield
            server.terminate()
            assert server.wait(30) == 0
        finally:
            server.kill()


@pytest.mark.parametrize("name", ["hello.py", "static.py"])
def test_a_component_answers_its_caller(environment, name):
    port = free_port()
    serve, call, expected = {"hello.py": ((), "Ada", "Hello,\nAda!\n"), "static.py": ((port,), port, "[1, 2, 3]\n")}[
        name
    ]
    with serving(environment, name, "serve", *serve):
        assert subprocess.check_output(command(name, "call", call), env=environment, text=True, timeout=60) == expected


def test_the_token_worker_answers_a_frontend(environment, run, tiny):
    with serving(environment, "token_worker.py", tiny.folder):
        assert run("run", "out=dyn", stdin="a prompt of several blocks").stdout == (
            "user: a prompt of several blocksassistant: \n"
        )
