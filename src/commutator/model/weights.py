"""Finds the files that hold a model's weights, and makes a digest of all of their bytes."""

import hashlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from commutator.model.card import digest_of
from commutator.model.disk_cache import cached_folder
from commutator.model.source import ModelSource

# The Hub's cache links each large file to a blob that is named after the file's SHA-256.
_HUB_BLOB = re.compile(r"\.\./(?:\.\./)+blobs/([0-9a-f]{64})")
# Each read waits for the GIL, which a loading engine mostly holds, so there must be few of them.
_READ_BYTES = 32 << 20
_THREADS = 4
# A second caller waits for the first one's results instead of reading the same files again.
_ONE_AT_A_TIME = threading.Lock()


def checkpoint_files(folder: Path) -> list[Path]:
    """Returns the files that transformers would load from this folder."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        if (whole := folder / f"{stem}.{suffix}").exists():
            return [whole]
        if (index := folder / f"{stem}.{suffix}.index.json").exists():
            named = sorted(folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values()))
            # Some repositories keep an index of one format beside the files of the other.
            if any(path.exists() for path in named):
                return named
        if parts := sorted(folder.glob(f"{stem}*.{suffix}")):
            return parts
    return []


def weights_digest(source: ModelSource) -> str | None:
    """Equal weights get equal digests wherever they are kept. Returns None unless all of them can be read here."""
    folder = Path(source.folder)
    try:
        paths = source.gguf_parts or checkpoint_files(folder) or sorted(folder.glob("*.safetensors"))
        if paths and not source.gguf:
            # sentence-transformers keeps the weights of its last layers in numbered folders.
            modules = sorted(folder.glob("[0-9]*_*/"))
            paths += [path for module in modules for path in checkpoint_files(module)]
        with _ONE_AT_A_TIME, ThreadPoolExecutor(_THREADS, "weights-digest") as threads:
            return digest_of(" ".join(threads.map(_file_digest, paths)).encode()) if paths else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        # The engine reports a file that is missing or an index that is damaged, if it needs them.
        return None


def _file_digest(path: Path) -> str:
    status = path.stat()
    if path.is_symlink() and (blob := _HUB_BLOB.fullmatch(str(path.readlink()))):
        return blob[1]
    # Tools that copy a file can keep its modification time, but not the time at which its inode changed.
    return _remembered_digest(path.resolve(), f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")


@lru_cache(maxsize=4096)
def _remembered_digest(path: Path, version: str) -> str:
    def compute(folder: Path) -> None:
        digest, buffer = hashlib.sha256(), memoryview(bytearray(min(_READ_BYTES, path.stat().st_size)))
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                digest.update(buffer[:count])
        (folder / "sha256").write_text(digest.hexdigest())

    return (cached_folder(f"sha256 {path} {version}", compute) / "sha256").read_text()
