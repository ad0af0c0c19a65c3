"""A supervised worker process. Its arguments are a lifeline, a report file and a WorkerConfig as JSON."""

import fcntl
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable

import msgspec

from commutator.launch.process import Signals, leave, set_up_process
from commutator.launch.worker_process import WorkerConfig, WorkerProcess
from commutator.protocol.errors import SetupError
from commutator.runtime.discovery import make_store
from commutator.runtime.network import cluster_secret
from commutator.runtime.runtime import Runtime

# The report holds this once the worker serves, and then why it ended, if it knows.
READY = b"ready\n"


def _die_with_parent(lifeline: int) -> None:
    """The parent holds the pipe's other end and never writes. When it closes, our whole process group is killed."""
    if hasattr(fcntl, "F_SETSIG"):
        # On Linux the kernel does it, even if this process is stuck with the GIL held.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


async def _serve(config: WorkerConfig, worker: WorkerProcess, on_ready: Callable[[], object]) -> None:
    store = make_store(config.discovery)
    async with Runtime(store, lambda: config.listening, cluster_secret(), config.timeouts.stuck_s) as runtime:
        await worker.serve(runtime, on_ready)


def main() -> None:
    lifeline, report = int(sys.argv[1]), int(sys.argv[2])
    _die_with_parent(lifeline)
    set_up_process()
    try:
        config = msgspec.convert(json.loads(sys.argv[3]), WorkerConfig)
        signals = Signals()
        signals.run(_serve(config, WorkerProcess(config, signals), lambda: os.pwrite(report, READY, 0)))
    except Exception as error:
        # Only the supervisor prints it, so that a failure which all workers share is shown once.
        cause = str(error) if isinstance(error, SetupError) else traceback.format_exc()
        os.pwrite(report, cause.encode(errors="replace"), os.fstat(report).st_size)
        leave(1)
    leave(0)


if __name__ == "__main__":
    main()
