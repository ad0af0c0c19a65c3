"""Endpoint names."""

import re
import secrets

from msgspec import Struct

from commutator.protocol.errors import SetupError

SCHEME = "dyn://"
_PRIVATE_PREFIX = "private-"
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_NAME_RULE = "1 to 64 letters, digits, '-' or '_'"


class Endpoint(Struct, frozen=True):
    """Any number of instances can serve one endpoint. A namespace holds components, and a component holds endpoints."""

    namespace: str
    component: str
    name: str

    @staticmethod
    def parse(text: str) -> "Endpoint":
        parts = text.removeprefix(SCHEME).split(".")
        if len(parts) != 3 or not all(map(_NAME.fullmatch, parts)):
            raise SetupError(
                f"{text!r} is not an endpoint. Write dyn://namespace.component.endpoint, each part {_NAME_RULE}."
            )
        return Endpoint(*parts)

    def __str__(self) -> str:
        return f"{SCHEME}{self.namespace}.{self.component}.{self.name}"


def check_namespace(namespace: str) -> str:
    if not _NAME.fullmatch(namespace):
        raise SetupError(f"{namespace!r} is not a namespace. Use {_NAME_RULE}.")
    return namespace


def private_namespace() -> str:
    """Returns a new namespace that only those who name it look into."""
    return _PRIVATE_PREFIX + secrets.token_hex(6)


def is_private(namespace: str) -> bool:
    return namespace.startswith(_PRIVATE_PREFIX)
