"""Sorts a command line's flags into those that are translated, ignored, refused and passed on."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from commutator import SetupError

_FLAG = re.compile(r"--?[A-Za-z]")
# Flags that start like this take no value.
_SWITCHES = ("no-", "use-", "enable-")


class Flags:
    """Each method removes the flags that it deals with. A name is a pattern, with dashes for underscores."""

    def __init__(self, words: Sequence[str]) -> None:
        self.rest = list(words)
        self.ignored: list[str] = []

    def take(self, *names: str, variable: str = "") -> str | None:
        """Returns the last value given, or else the variable's."""
        found = self._remove(names, switch=False)
        if found and not found[-1][1]:
            raise SetupError(f"{found[-1][0]} needs a value.")
        return found[-1][1] if found else os.environ.get(variable) or None

    def switch(self, *names: str) -> bool:
        return bool(self._remove(names, switch=True))

    def ignore(self, names: Iterable[str]) -> None:
        self.ignored += [flag for flag, _ in self._remove(names, switch=False)]

    def refuse(self, reasons: dict[str, str]) -> None:
        for names, reason in reasons.items():
            for flag, _ in self._remove(names.split(), switch=False):
                raise SetupError(f"{flag} is not supported: {reason}.")

    def rename(self, names: dict[str, str]) -> list[str]:
        """Maps Dynamo's spellings to our flag. The last spelling may be a variable."""
        words = []
        for theirs, ours in names.items():
            *others, last = theirs.split()
            value = self.take(*others, variable=last) if last.isupper() else self.take(*others, last)
            words += [] if value is None else [f"{ours}={value}"]
        return words

    def _remove(self, names: Iterable[str], *, switch: bool) -> list[tuple[str, str]]:
        names, found, kept, words = list(names), [], [], self.rest[::-1]
        while words:
            word = words.pop()
            flag, equals, value = word.partition("=")
            name = flag.lstrip("-").replace("_", "-")
            if not flag.startswith("-") or not any(fnmatchcase(name, pattern) for pattern in names):
                kept.append(word)
                continue
            if not (equals or switch or name.startswith(_SWITCHES)) and words and not _FLAG.match(words[-1]):
                value = words.pop()
                if words and name == "served-model-name" and not _FLAG.match(words[-1]):
                    raise SetupError(f"{flag} takes one name here.")
            found.append((flag, value))
        self.rest = kept
        return found
