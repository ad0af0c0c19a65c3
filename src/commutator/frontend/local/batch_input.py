"""Reads the lines of a batch file."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from commutator.frontend.local.batch_lines import EXAMPLE
from commutator.protocol.errors import SetupError
from commutator.protocol.text import encoding_of


class Line(NamedTuple):
    number: int
    text: str

    @property
    def content(self) -> bytes:
        """Returns the line in UTF-8, with any bad bytes as they were."""
        return self.text.encode(errors="surrogateescape")

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.content)


class BatchFile:
    """Reads the whole file when it is made, so that one which cannot be read is refused at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise SetupError(f"There is no file {path}. Pass a JSON Lines file, each line like {EXAMPLE}.")
        self.total, whole = 0, xxhash.xxh3_64()
        for line in self.lines():
            self.total += 1
            whole.update(b"%d %b\n" % (line.number, line.content))
        self.digest = whole.hexdigest()
        if self.total == 0:
            raise SetupError(f"{path} is empty. Give it one JSON object a line, like {EXAMPLE}.")

    def lines(self) -> Iterator[Line]:
        """Yields the lines that are not blank."""
        try:
            with self.path.open("rb") as file:
                encoding = encoding_of(file.read(4))
            # Bad bytes are kept, so that they fail their own line only.
            with self.path.open(encoding=encoding, errors="surrogateescape") as file:
                # Files that were joined with `cat` have byte-order marks in the middle.
                texts = (text.strip().lstrip("\ufeff") for text in file)
                yield from (Line(number, text) for number, text in enumerate(texts, 1) if text)
        except OSError as error:
            raise SetupError(f"Cannot read {self.path}: {error.strerror}.") from error
        except UnicodeError as error:
            raise SetupError(f"{self.path} is damaged UTF-16 or UTF-32: {error}. Save it as UTF-8.") from error
