import os
import random
import re
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx2
import openai
import psutil

from tests.support.waiting import wait_for

COMMUTATOR = str(Path(sys.executable).parent / "commutator")


class Command:
    """A `commutator` process, as started in a terminal of its own."""

    def __init__(self, arguments, log, environment, prefix=(), program=COMMUTATOR):
        self._log = log
        self._client = None
        self._lock = threading.Lock()
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*map(str, (*prefix, program, *arguments))],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def ready(self):
        wait_for(lambda: "Ready: " in self.log or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.log
        return self

    @property
    def url(self):
        return re.search(r"Ready: .* (http://\S+)", self.ready().log)[1]

    @property
    def client(self):
        with self._lock:
            if self._client is None:
                http = httpx2.Client(trust_env=False, timeout=120)
                self._client = openai.OpenAI(base_url=self.url, api_key="none", max_retries=0, http_client=http)
        return self._client

    def models(self):
        return [model.id for model in self.client.models.list()]

    def workers(self):
        health = self.client._client.get(self.url.removesuffix("v1") + "health").json()
        return sum(model["workers"] for model in health["models"].values())

    def descendants(self, at_least=1):
        """A claim about all of them would hold for none, so by default there must be one."""
        found = psutil.Process(self.process.pid).children(recursive=True)
        assert len(found) >= at_least, self.log
        return found

    def end(self):
        if self._client:
            self._client.close()
        with suppress(psutil.NoSuchProcess):
            for process in self.descendants(0) if self.process.poll() is None else ():
                process.kill()
        self.process.kill()
        self.process.wait()


def environment_in(folder):
    """The default discovery folder, but not the one that the developer's own servers use."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return {**inherited, "TMPDIR": str(folder), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}


def free_ports(count):
    """The first of several in a row, below those that the system hands out."""
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def worker_metric(port, name):
    page = httpx2.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
    return next(float(line.split()[1]) for line in page.splitlines() if line.startswith(f"commutator_worker_{name}"))
