"""Runs a command, and leaves none of its descendants behind when it ends or when our standard input closes.

Engines put their own children in other process groups, where an orphan would keep its GPU.
"""

import ctypes
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.05
_GRACE_S = 2.0


def main() -> None:
    if sys.platform == "linux":
        # Orphans become our children, and so can still be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A service manager may signal every process at once. The worker decides when its engine ends.
    signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    except OSError as error:
        sys.exit(f"Error: cannot run {sys.argv[1]}: {error.strerror}")
    while child.poll() is None and not select.select([sys.stdin], [], [], _POLL_S)[0]:
        pass
    descendants = psutil.Process().children(recursive=True)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_S)
    for process in {*descendants, *psutil.Process().children(recursive=True)}:
        with suppress(psutil.Error):
            process.kill()
    status = child.wait()
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
