"""Translates a request's reasoning effort into the variables that a chat template knows."""

from collections.abc import Callable
from typing import Any

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SWITCHES = ("enable_thinking", "thinking")
_VARIABLE = "reasoning_effort"
# A template that prints any word that it is given is taken to know these.
_USUAL_LEVELS = ("low", "medium", "high")
_NO_LEVEL = "samplelevel"


class Efforts:
    def __init__(self, source: str, variables: set[str], render: Callable[[dict[str, Any]], str]) -> None:
        """`render` gives a sample prompt with these variables, or nothing if the template refuses them."""
        self._switches = [name for name in SWITCHES if name in variables]
        self._levels: list[str] = []
        if _VARIABLE in variables:
            on = dict.fromkeys(self._switches, True)
            named = [level for level in LEVELS if f"'{level}'" in source or f'"{level}"' in source]
            named += _USUAL_LEVELS if _NO_LEVEL in render({**on, _VARIABLE: _NO_LEVEL}) else ()
            self._levels = [level for level in LEVELS if level in named and render({**on, _VARIABLE: level})]

    def variables(self, effort: str | None) -> dict[str, Any]:
        """Agents send an effort whatever the model, so a template that has no such setting ignores it."""
        if effort is None:
            return {}
        variables: dict[str, Any] = dict.fromkeys(self._switches, effort != "none")
        if effort not in LEVELS:
            # The level may be one of the template's own.
            variables[_VARIABLE] = effort
        elif levels := [level for level in self._levels if level != "none" or effort == "none"]:
            # Of two levels that are equally near, the higher wins.
            nearest = min(reversed(levels), key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))
            if effort != "none" or nearest == "none" or not self._switches:
                variables[_VARIABLE] = nearest
        return variables
