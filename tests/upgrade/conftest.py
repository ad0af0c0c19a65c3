"""Starts real processes of this checkout and of the last release, which `make test-upgrade` unpacks."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.commands import Command, environment_in
from tests.support.models import write_random_model
from tests.support.servers import Etcd
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
SOURCES = {"old": ROOT / ".peers/released/src", "new": ROOT / "src"}
# With -P, only PYTHONPATH decides which version a process and its children import.
PYTHON = (sys.executable, "-P", "-m")


class Cluster:
    sources = SOURCES

    def __init__(self, folder, discovery, exits):
        self._folder = folder
        self._discovery = ("--discovery", discovery)
        self._exits = exits
        self._started = 0

    def _environment(self, version):
        return {**environment_in(self._folder), "PYTHONPATH": str(SOURCES[version]), "OMP_NUM_THREADS": "1"}

    def _start(self, version, *arguments):
        self._started += 1
        log = self._folder / f"{self._started}-{version}.log"
        command = Command(("run", *self._discovery, *arguments), log, self._environment(version), PYTHON, "commutator")
        self._exits.callback(command.end)
        return command

    def frontend(self, version, *flags):
        return self._start(version, "in=http", "out=dyn", "--http-port", 0, *flags)

    def worker(self, version, *arguments, endpoint="t.worker.generate"):
        return self._start(version, f"in=dyn://{endpoint}", *arguments)

    def status(self, version):
        command = [*PYTHON, "commutator", "status", "--json", *self._discovery]
        return subprocess.run(command, capture_output=True, text=True, env=self._environment(version), timeout=60)

    def wait_for_workers(self, frontend, workers):
        for worker in workers:
            worker.ready()
        wait_for(lambda: frontend.workers() == len(workers))


@pytest.fixture(params=["folder", "etcd"])
def cluster(request, tmp_path):
    assert SOURCES["old"].is_dir(), "The last release is not unpacked. Run these tests with `make test-upgrade`."
    with ExitStack() as exits:
        etcd = request.param == "etcd" and exits.enter_context(Etcd(tmp_path / "etcd"))
        yield Cluster(tmp_path, etcd.url if etcd else f"file:{tmp_path / 'discovery'}", exits)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("models") / "m", max_position_embeddings=4096)
