"""How fast all cores together can read main memory: the best of several access patterns."""

import ctypes
import itertools
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from commutator.launch.workers.placement import usable_cores

# Far more than any last-level cache holds.
_BYTES = 2 << 30
_REPEATS = 2
# A core keeps more reads in flight when it follows several streams, so NumPy's sum would understate the bandwidth.
_STREAMS = (1, 2, 4, 8)
_PREFETCH_LINES = (0, 16)
_SOURCE = """
typedef unsigned long half_line __attribute__((vector_size(32), aligned(8)));

unsigned long read_all(const half_line *data, long lines, long streams, long ahead) {
    half_line seen = {0};
    long each = lines / streams;
    for (long line = 0; line < each; line++)
        for (long stream = 0; stream < streams; stream++) {
            const half_line *at = data + 2 * (stream * each + line);
            if (ahead) __builtin_prefetch(at + 2 * ahead);
            seen ^= at[0] ^ at[1];
        }
    return seen[0] ^ seen[1] ^ seen[2] ^ seen[3];
}
"""


@cache
def _kernel():
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, "read.so")
        command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        kernel = ctypes.CDLL(str(library)).read_all
    kernel.argtypes = [ctypes.c_void_p, ctypes.c_long, ctypes.c_long, ctypes.c_long]
    return kernel


def read_bytes_per_s():
    kernel, threads = _kernel(), usable_cores()
    # The odd factor keeps the streams from falling into the same cache sets.
    lines = (_BYTES // 64 // threads // max(_STREAMS) | 0x155) * max(_STREAMS)
    times_s = []
    with ThreadPoolExecutor(threads) as pool:
        # Written first, because untouched pages all map to one page of zeros.
        parts = list(pool.map(lambda _: np.ones(lines * 8, np.uint64), range(threads)))
        for _, streams, ahead in itertools.product(range(_REPEATS), _STREAMS, _PREFETCH_LINES):
            started_s = time.perf_counter()
            for reading in [pool.submit(kernel, part.ctypes.data, lines, streams, ahead) for part in parts]:
                reading.result()
            times_s.append(time.perf_counter() - started_s)
    return threads * lines * 64 / min(times_s)


if __name__ == "__main__":
    print(f"{read_bytes_per_s() / 1e9:.1f} GB/s on {usable_cores()} cores")
