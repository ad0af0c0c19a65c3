"""Keeps small files that take seconds to make."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from commutator.model.card import digest_of

# Raise it whenever the files that are written here change.
_VERSION = 2


def cached_folder(key: str, fill: Callable[[Path], None]) -> Path:
    """`fill` writes the files into the folder that it is given. With no cache to write to, it is called every time."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "commutator")  # noqa: PTH111
    folder = root / digest_of(os.fsencode(f"{_VERSION} {key}"))[:32]
    try:
        if folder.exists():
            return folder
        root.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=root))
    except OSError:
        folder = draft = Path(tempfile.mkdtemp(prefix="commutator-"))
        atexit.register(shutil.rmtree, draft, ignore_errors=True)
    try:
        fill(draft)
        # Another process may have got there first.
        with suppress(OSError):
            draft.rename(folder)
    finally:
        if draft != folder:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
