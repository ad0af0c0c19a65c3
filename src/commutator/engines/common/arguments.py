"""Joins a user's engine arguments to our defaults, so that the user's always win."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

from commutator.protocol.errors import SetupError
from commutator.protocol.text import encoding_of


class Style(Enum):
    PLAIN = auto()
    # `--no-flag` switches one off.
    NEGATING = auto()
    UNDERSCORES = auto()


def _normal(flag: str) -> str:
    """vLLM also takes `--config.key value`, and most parsers take either separator."""
    return flag.partition("=")[0].partition(".")[0].replace("_", "-").lstrip("-").removeprefix("no-")


class Arguments:
    """Flags are named without their dashes, with `|` between the spellings of one."""

    def __init__(self, given: Sequence[str]) -> None:
        self._given = list(given)

    def _places(self, names: str) -> list[int]:
        spellings = set(map(_normal, names.split("|")))
        return [place for place, word in enumerate(self._given) if word.startswith("-") and _normal(word) in spellings]

    def has(self, names: str) -> bool:
        return bool(self._places(names))

    def _spans(self, names: str) -> list[slice]:
        """Returns where each use of a flag stands, together with its values."""
        spans = []
        for place in self._places(names):
            end = place + (1 if "=" in self._given[place] else 2)
            while end < len(self._given) and not self._given[end].startswith("-"):
                end += 1
            spans.append(slice(place, end))
        return spans

    def values(self, names: str) -> list[str]:
        uses = (self._given[span] for span in self._spans(names))
        return [value for flag, *rest in uses for value in (*flag.split("=", 1)[1:], *rest)]

    def value(self, names: str) -> str | None:
        return next(reversed(self.values(names)), None)

    def take(self, names: str) -> list[str]:
        """Removes a flag and returns its values. A secret must not reach a command line, which every user can read."""
        values = self.values(names)
        for span in reversed(self._spans(names)):
            del self._given[span]
        return values

    def take_as_variable(self, names: str, variable: str) -> dict[str, str]:
        return {variable: values[-1]} if (values := self.take(names)) else {}

    def number(self, names: str) -> int | None:
        value = self.value(names)
        if value is not None and not value.removeprefix("-").isdecimal():
            raise SetupError(f"The engine's --{names.partition('|')[0]} must be a whole number, not {value!r}.")
        return None if value is None else int(value)

    def over(self, defaults: Mapping[str, Any], style: Style = Style.PLAIN) -> list[str]:
        """Returns the defaults that the user did not give, then the user's words. Some parsers refuse a repeat."""
        words = []
        for names, value in defaults.items():
            if value is None or self.has(names):
                continue
            dashes = "-" if names.startswith("-") and not names.startswith("--") else "--"
            name = names.partition("|")[0].lstrip("-")
            name = name.replace("-", "_") if style is Style.UNDERSCORES else name.replace("_", "-")
            if value is not False:
                values = [] if value is True else value if isinstance(value, list) else [value]
                words += [dashes + name, *(item if isinstance(item, str) else json.dumps(item) for item in values)]
            elif style is Style.NEGATING:
                words.append(f"--no-{name}")
        return [*words, *self._given]


def read_options(path: Path) -> dict[str, Any]:
    example = 'Write one JSON object, such as {"max_num_seqs": 64}.'
    try:
        content = path.read_bytes()
        options = json.loads(content.decode(encoding_of(content)), parse_float=_number)
    except OSError as error:
        raise SetupError(f"Cannot read --extra-engine-args {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        hint = "Save it as UTF-8." if b"\0" in content else example
        raise SetupError(f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. {hint}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is nested too deeply, or holds too long a number. {example}") from error
    if not isinstance(options, dict):
        raise SetupError(f"{path} does not hold an object. {example}")
    if "\\u0000" in json.dumps(options):
        raise SetupError(f"{path} holds a NUL character, which no argument can. Remove it.")
    return options


def _number(text: str) -> float:
    """Spreadsheets write 12 as 12.0, which a flag for a whole number would refuse."""
    return int(number) if (number := float(text)).is_integer() else number
