import sys

import psutil

from commutator.engines.common.servers.process import ServerProcess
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
