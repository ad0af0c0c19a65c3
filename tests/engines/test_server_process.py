import os
import re
import sys

import psutil
import pytest

from commutator.engines.common.servers.process import ServerProcess
from commutator.engines.registry import load_engine
from commutator.runtime.network import Listening
from tests.support.engines import spec_for
from tests.support.waiting import until

SERVER = """
import subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
open(sys.argv[1], "w").write(f"{child.pid}\\n")
print("loading", "ValueError: no room", "goodbye", sep="\\n", flush=True)
time.sleep(float(sys.argv[2]))
sys.exit(3)
"""


async def start(tmp_path, lifetime_s):
    path = tmp_path / "pid"
    server = ServerProcess("server", [sys.executable, "-c", SERVER, str(path), str(lifetime_s)])
    await until(lambda: path.exists() and path.read_text().endswith("\n"))
    return server, int(path.read_text())


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_dead_server_leaves_its_error_and_no_orphan(tmp_path):
    server, orphan = await start(tmp_path, 0)
    await until(lambda: not server.alive)
    assert await server.stderr_tail() == "It exited with status 3. Its last errors:\n    ValueError: no room"
    await until(lambda: gone(orphan))
    await server.stop()


async def test_stopping_ends_children_in_other_sessions(tmp_path):
    server, child = await start(tmp_path, 600)
    await server.stop()
    await until(lambda: gone(child) and not server.alive)


# It stands in for each engine's server, and prints where it finds its key.
SHOWS_ITS_KEY = """
import os, sys, psutil
processes = [psutil.Process(), psutil.Process().parent()]
given = [word.partition("=")[2] for word in sys.argv if word.startswith("--api-key=")]
given += [os.environ[name] for name in ("LLAMA_API_KEY", "VLLM_API_KEY") if name in os.environ]
(key,) = given
exposed = any(key in word or "hf_secret" in word for process in processes for word in process.cmdline())
print(f"Error: key {key}, backwards {key[::-1]}, exposed {exposed}")
"""


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("sglang", ["--api-key", "hunter2"]),
        ("sglang", []),
        ("vllm-rs", ["--api-key=hunter2", "--hf-token", "hf_secret"]),
        ("llamacpp", ["--api-key", "hunter2", "-hft", "hf_secret", "--seed", "1"]),
    ],
)
async def test_a_key_reaches_its_server_but_no_command_line_and_no_log(tmp_path, monkeypatch, tiny, kind, arguments):
    (tmp_path / "sglang").mkdir()
    for name in ("sglang/launch_server.py", "vllm-rs", "llama-server"):
        (tmp_path / name).write_text(f"#!{sys.executable}\n{SHOWS_ITS_KEY}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "sglang" / "__init__.py").touch()
    for name in ("PATH", "PYTHONPATH"):
        monkeypatch.setenv(name, str(tmp_path), prepend=os.pathsep)
    for name in ("LLAMA_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    # A prefill worker that other hosts can reach makes up a key of its own. The stand-in opens no port.
    reachable = {} if arguments else {"role": "prefill", "listening": Listening("0.0.0.0", 0, "127.0.0.1")}
    engine = load_engine(spec_for(kind, tiny, *arguments, **reachable))
    await until(lambda: not engine._process.alive)
    backwards = "2retnuh" if arguments else r"\w{32}"
    assert re.search(rf"key \[hidden\], backwards {backwards}, exposed False", await engine.stderr_tail())
    await engine.close()
