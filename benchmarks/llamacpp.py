"""The programs of the llama.cpp that the Makefile builds for the CPU at hand."""

import subprocess
import sys
from contextlib import contextmanager

from deployments import PEERS, deployment

from commutator.launch.workers.placement import usable_cores

HOME = PEERS / "llamacpp-native"
# As many as our worker takes.
THREADS = usable_cores()


def program(name):
    path = HOME / "build" / "bin" / name
    if not path.exists():
        raise SystemExit(f"There is no {path}. Run this benchmark through make, which builds it.")
    return path


def output_of(*command):
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise SystemExit(f"{output[-3000:]}\nThis failed: {' '.join(done.args)}")
    return output


def convert(folder, target, kind):
    converter = HOME / "source" / "convert_hf_to_gguf.py"
    output_of(sys.executable, converter, folder, "--outfile", target, "--outtype", kind.lower())


def quantize(source, target, kind):
    output_of(program("llama-quantize"), source, target, kind, THREADS)


@contextmanager
def llama_server(gguf, *arguments):
    with deployment() as started:
        address = ["--host", "127.0.0.1", "--port", started.port]
        started.start(program("llama-server"), "--model", gguf, *address, *arguments)
        started.wait_until_healthy()
        yield started
