"""llama.cpp ignores what it cannot enforce in a JSON Schema, and sometimes the whole schema. We refuse that first."""

import re
from typing import Any

from commutator.protocol.errors import RequestError, unsupported

_IGNORED = (
    "not",
    "if",
    "contains",
    "patternProperties",
    "prefixItems",
    "multipleOf",
    "uniqueItems",
    "dependentSchemas",
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_MAX_COUNT = 1000
_BY_NAME = ("properties", "$defs", "definitions")
_NESTED = ("items", "additionalProperties", "anyOf", "oneOf", "allOf")
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": " "}
_PATTERN_PART = re.compile(r"\\.|.", re.DOTALL)


def for_llamacpp(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(for_llamacpp, schema))
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    for key, value in schema.items():
        is_number = isinstance(value, int | float)
        if (key in _IGNORED and value) or (key in _BOUNDS and "number" in str(schema.get("type"))):
            raise _refusal(f"`{key}`")
        if key in _COUNTS and is_number and value > _MAX_COUNT:
            raise _refusal(f"a `{key}` above {_MAX_COUNT}")
        if key == "pattern":
            schema[key] = _pattern(str(value))
        elif key in _NESTED:
            schema[key] = for_llamacpp(value)
        elif key in _BY_NAME and isinstance(value, dict):
            schema[key] = {name: for_llamacpp(inner) for name, inner in value.items()}
    return schema


def _pattern(pattern: str) -> str:
    counts = (int(count) for count in re.findall(r"[{,](\d{1,9})[,}]", pattern))
    if pattern[:1] + pattern[-1:] != "^$" or re.search(r"\(\?[^:]", pattern) or max(counts, default=0) > _MAX_COUNT:
        raise _refusal(f"the pattern {pattern!r}")
    parts, in_class = [], False
    for part in _PATTERN_PART.findall(pattern):
        in_class = part == "[" or (in_class and part != "]")
        if len(part) == 2 and part[1] in _CLASSES:
            part = _CLASSES[part[1]] if in_class else f"[{_CLASSES[part[1]]}]"
        elif len(part) == 2 and part[1] not in "nrtxu":
            if part[1].isalnum():
                raise _refusal(f"{part} in a pattern")
            part = f"\\x{ord(part[1]):02x}" if in_class else f"[\\x{ord(part[1]):02x}]"
        parts.append(part)
    return "".join(parts)


def _refusal(what: str) -> RequestError:
    return unsupported("response_format", f"llama.cpp cannot enforce {what}")
