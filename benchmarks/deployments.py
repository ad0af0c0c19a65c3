"""What the benchmarks share to start commutator and its peers side by side, and to compare them."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from light_client import KEY

PEERS = Path(__file__).parents[1] / ".peers"
DYNAMO_PYTHON = PEERS / "dynamo" / "bin" / "python"


def _opener(tls=None):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls))
    opener.addheaders.append(("authorization", f"Bearer {KEY}"))
    return opener


OPENER = _opener()


class Deployment:
    """Processes that share one HTTP port, one discovery folder and one log, all on loopback."""

    def __init__(self, scratch, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.commutator = [sys.executable, "-m", "commutator", "run", "--discovery", f"file:{scratch}/discovery"]
        self.processes = []
        self._log = log
        self._environment = os.environ | {
            "DYN_DISCOVERY_BACKEND": "file",
            "DYN_FILE_KV": f"{scratch}/discovery",
            "DYN_EVENT_PLANE": "zmq",
            "DYN_TCP_RPC_HOST": "127.0.0.1",
            "DYN_TCP_RESPONSE_STREAM_HOST": "127.0.0.1",
            "DYN_EVENT_PLANE_HOST": "127.0.0.1",
            # Neither frontend writes a line for each request.
            "DYN_LOG": "warn",
        }

    def start(self, *command):
        command = list(map(str, command))
        self.processes.append(subprocess.Popen(command, env=self._environment, stdout=self._log, stderr=self._log))
        return self.processes[-1]

    def our_frontend(self):
        return ["env", "COMMUTATOR_LOG=warning", *self.commutator, "in=http", "out=dyn", "--http-port", self.port]

    def with_tenant(self):
        """Returns the flag for a config file that names the client's key."""
        (path := Path(self._log.name).with_name("tenants.yaml")).write_text(f"tenants: {{bench: {{keys: [{KEY}]}}}}")
        return ["--config", path]

    def dynamo_frontend(self, python):
        return [python, "-m", "dynamo.frontend", "--http-host", "127.0.0.1", "--http-port", self.port]

    def wait_for_line(self, text):
        while text not in Path(self._log.name).read_text():
            if any(process.poll() is not None for process in self.processes):
                raise ChildProcessError("a process ended")
            time.sleep(0.01)

    def wait_until_healthy(self):
        while all(process.poll() is None for process in self.processes):
            with suppress(OSError), OPENER.open(f"http://127.0.0.1:{self.port}/health", timeout=5):
                return
            time.sleep(0.05)
        raise ChildProcessError("a process ended")

    def wait_until_listed(self, workers=None, tls=None):
        """Only commutator's /health counts workers."""
        url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}/{'health' if workers else 'v1/models'}"
        opener = _opener(tls)
        for _ in range(240):
            with suppress(OSError), opener.open(url, timeout=5) as response:
                page = json.load(response)
                if workers and sum(model["workers"] for model in page["models"].values()) == workers:
                    time.sleep(1)  # For the faster tokenizer, which loads after that.
                    return
                if page.get("data"):
                    time.sleep(3)  # For the second worker.
                    return
            if any(process.poll() is not None for process in self.processes):
                raise ChildProcessError("a process ended")
            time.sleep(0.5)
        raise TimeoutError("the model was never listed")


def tls_variables(folder):
    """Writes a CA and a certificate of its, and returns the variables that switch the cluster's TLS on."""
    import trustme

    authority = trustme.CA()
    leaf = authority.issue_cert("commutator.example")
    files = {"CERT": leaf.cert_chain_pems[0], "KEY": leaf.private_key_pem, "CA": authority.cert_pem}
    for name, blob in files.items():
        blob.write_to_path(Path(folder, name))
    return {f"COMMUTATOR_CLUSTER_{name}": str(Path(folder, name)) for name in files}


@contextmanager
def deployment():
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w") as log:
        started = Deployment(scratch, log)
        try:
            yield started
        except Exception:
            print(Path(scratch, "log").read_text()[-4000:], file=sys.stderr)
            raise
        finally:
            for process in started.processes:
                process.kill()
                process.wait()


@contextmanager
def our_server(model, *arguments):
    """`commutator serve` with the built-in engine. Its model is called `m`."""
    with deployment() as started:
        names = ["out=torch", model, "--model-name", "m", "--http-port", started.port]
        started.start(*started.commutator, "in=http", *names, *arguments)
        started.wait_for_line("Ready: ")
        started.wait_until_listed(workers=1)
        yield started


def apart(function, *arguments):
    """In a process of its own, which hands all of its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def in_turns(sides, round_number):
    """The order is reversed in every other round, so that a machine whose speed drifts favours no side."""
    return list(sides)[:: -1 if round_number % 2 else 1]


def print_table(header, rows):
    """In Markdown. A table without rows is left out."""
    if rows:
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        print()
        for row in (header, ["-" * width for width in widths], *rows):
            print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")


def raw_request(path, body):
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: bench\r\nconnection: close\r\ncontent-type: application/json"
    return f"{head}\r\ncontent-length: {len(content)}\r\n\r\n".encode() + content
