"""Turns arguments that a model wrote one by one, without quotes, into JSON of the types that a tool's schema allows."""

import json
from collections.abc import Iterator
from typing import Any

from commutator.model.parsing.reader import Emit
from commutator.model.parsing.values import bare_value, escaped, loaded

# These bound the work on a schema that refers to itself or branches widely.
_MAX_DEPTH = 4
_MAX_BRANCHES = 16
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class ArgumentWriter:
    """Streams a value that can only be a string, and holds any other until it is whole."""

    def __init__(self, schema: dict[str, Any], emit: Emit) -> None:
        self._schema = schema
        self._emit = emit
        self._lead = "{"
        self._types: set[str] = set()
        self._held = ""
        self._streaming = False

    def keys(self) -> list[str]:
        return [key for properties in self._properties() for key in properties]

    def key(self, key: str) -> None:
        self._emit(f"{self._lead}{json.dumps(key, ensure_ascii=False)}: ")
        self._lead = ", "

    def start(self, key: str, *, is_string: bool | None = None) -> None:
        """`is_string` is what the format itself says of the value, if it says anything."""
        self.key(key)
        stated = {name for one in self._properties() if key in one for name in _types_of(one[key], self._schema)}
        self._types = stated if is_string is None else {"string"} if is_string else set()
        self._held, self._streaming = "", False

    def write(self, text: str) -> None:
        self._held += text
        only_text = self._types == {"string"} or (self._types == {"string", "null"} and len(self._held) > len("null"))
        if self._streaming or only_text:
            self._emit('"' * (not self._streaming) + escaped(self._held))
            self._held, self._streaming = "", True

    def finish(self) -> None:
        self._emit('"' if self._streaming else _typed(self._held, self._types))

    def close(self) -> None:
        self._emit("{}" if self._lead == "{" else "}")

    def _properties(self) -> list[dict[str, Any]]:
        found = (branch.get("properties") for branch in _branches(self._schema, self._schema))
        return [properties for properties in found if isinstance(properties, dict)]


def _typed(text: str, types: set[str]) -> str:
    value = bare_value(text)
    if "string" not in types:
        return "null" if "null" in types and not text.strip() else value
    read = _TYPE_NAMES.get(type(loaded(value)), "null")
    fits = read in types or (read == "integer" and "number" in types) or "any" in types
    return value if fits else f'"{escaped(text)}"'


def _branches(schema: Any, root: Any, depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yields a schema, and all those that it refers to or combines."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return
    yield schema
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        yield from _branches(target, root, depth + 1)
    others = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    for other in others[:_MAX_BRANCHES] if isinstance(others, list) else ():
        yield from _branches(other, root, depth + 1)


def _types_of(schema: Any, root: Any) -> set[str]:
    types: set[str] = set()
    for branch in _branches(schema, root):
        values = [branch["const"]] if "const" in branch else branch.get("enum")
        if stated := branch.get("type"):
            types.update(map(str, stated if isinstance(stated, list) else [stated]))
        elif isinstance(values, list):
            types.update(_TYPE_NAMES.get(type(value), "null") for value in values)
        elif not branch.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
            types.add("any")
        if branch.get("nullable") is True:
            types.add("null")
    return types
