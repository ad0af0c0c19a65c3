"""The engines that `out=` can name."""

import importlib
from dataclasses import dataclass
from typing import Any

from commutator.engines.spec import EngineSpec
from commutator.protocol.engine import Engine


@dataclass(frozen=True)
class EngineKind:
    """Functions are named as `module.function`, so that an engine's libraries load only where it runs."""

    load: str
    # Runs once, before any worker starts: refuses what cannot work, and downloads what all workers need.
    prepare: str | None = None
    takes_text: bool = False
    takes_file: bool = False


ENGINES = {
    "torch": EngineKind("torch.load.load", prepare="torch.support.prepare"),
    "sim": EngineKind("sim.load"),
    "echo_core": EngineKind("echo.TokenEcho"),
    "echo_full": EngineKind("echo.TextEcho", takes_text=True),
    "pytok": EngineKind("python_file.load_token_engine", takes_file=True),
    "pystr": EngineKind("python_file.load_text_engine", takes_text=True, takes_file=True),
}


def prepare_engine(spec: EngineSpec) -> None:
    kind = ENGINES[spec.kind]
    if not kind.takes_text:
        spec.folder.check()
        spec.folder.context_length(spec.context_length)
    if kind.prepare:
        _call(kind.prepare, spec)


def load_engine(spec: EngineSpec) -> Engine[Any, Any]:
    engine: Engine[Any, Any] = _call(ENGINES[spec.kind].load, spec)
    return engine


def _call(name: str, spec: EngineSpec) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(f"commutator.engines.{module}"), function)(spec)
