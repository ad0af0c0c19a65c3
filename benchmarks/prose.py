"""English that never repeats: the distinct sentences of Python's manual and of the installed packages' docstrings."""

import re
import sysconfig
from pathlib import Path

from deployments import PEERS

_CACHE = PEERS / "prose.txt"
_ENOUGH = 6 << 20
_LINE = re.compile(r"^[ #]*((?:[A-Za-z][a-z'-]*[,.;:]? ){7,}[A-Za-z][a-z'-]*[,.;:]?)$", re.MULTILINE)


def _gather():
    lines, size = {}, 0
    for root in ("stdlib", "purelib"):
        for path in sorted(Path(sysconfig.get_path(root)).rglob("*.py")):
            for line in _LINE.findall(path.read_text(errors="replace")):
                size += len(line) * (line not in lines)
                lines[line] = None
            if size > _ENOUGH:
                return lines
    return lines


class Prose:
    def __init__(self):
        if not _CACHE.exists():
            _CACHE.write_text(" ".join(_gather()))
        self._words, self._taken = _CACHE.read_text().split(), 0

    def take(self, words):
        self._taken += words
        if self._taken > len(self._words):
            raise SystemExit("The prose has run out. Use fewer rounds.")
        return " ".join(self._words[self._taken - words : self._taken])
