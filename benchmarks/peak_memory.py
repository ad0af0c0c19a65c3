"""A worker's peak resident memory, and that of a process that only imports the same modules."""

import re
import subprocess
import sys
from pathlib import Path

import psutil

_WORKER = "commutator.launch.workers.child"
_LIST_MODULES = f"""
import os, sys
import {_WORKER}
from commutator.engines.registry import load_engine, prepare_engine
from commutator.engines.spec import EngineSpec
from commutator.model.source import ModelSource

model, dtype, *arguments = sys.argv[1:]
spec = EngineSpec("torch", "bench", source=ModelSource.find(model), dtype=dtype, arguments=tuple(arguments))
load_engine(prepare_engine(spec))
# An alias would bring in a module that the worker never imported.
names = [name for name, module in list(sys.modules.items()) if getattr(module, "__dict__", {{}}).get("__file__")]
print(*(name for name in names if sys.modules[name].__name__ == name), flush=True)
os._exit(0)
"""
_IMPORT_MODULES = """
import contextlib, importlib, sys

for name in sys.stdin.read().split():
    # Some modules are generated at run time.
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
print(open("/proc/self/status").read())
"""


def worker_peak_bytes(server):
    """Since it started, so loading counts, and so do the pages of mapped files."""
    (worker,) = (child for child in psutil.Process(server.pid).children(recursive=True) if _WORKER in child.cmdline())
    return _peak_bytes(Path(f"/proc/{worker.pid}/status").read_text())


def bare_imports_bytes(model, dtype, engine_arguments):
    """One process loads the engine to learn which modules that takes, and another imports only those."""
    modules = _python(_LIST_MODULES, model, dtype, *engine_arguments)
    return _peak_bytes(_python(_IMPORT_MODULES, stdin=modules))


def _python(program, *arguments, stdin=""):
    command = [sys.executable, "-P", "-c", program, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    return done.stdout


def _peak_bytes(status):
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) << 10
