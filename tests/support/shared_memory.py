"""Finds shared memory that a cluster still holds or has left behind. Other programs use /dev/shm too."""

from pathlib import Path


def left_in_shared_memory(processes):
    mapped = {area.path for process in processes for area in process.memory_maps()}
    files = (path for path in Path("/dev/shm").iterdir() if "commutator" in path.name or str(path) in mapped)
    return [*(path for path in mapped if "commutator-transfer" in path), *files]
