"""What an engine is told when it starts."""

import argparse
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from commutator.model.folder import ModelFolder
from commutator.model.source import ModelSource
from commutator.protocol.errors import SetupError

DEFAULT_BLOCK_SIZE = 16


@dataclass(frozen=True)
class EngineSpec:
    kind: str
    model_name: str
    # The FILE of `pytok:FILE` and `pystr:FILE`.
    file: str | None = None
    source: ModelSource | None = None
    context_length: int | None = None
    block_size: int = DEFAULT_BLOCK_SIZE
    dtype: str = "auto"
    # What followed `--` on the command line.
    arguments: tuple[str, ...] = ()
    # This worker's part of the machine's memory, and of its GPU's.
    host_memory_share: float = 1.0
    gpu_memory_share: float = 1.0

    @cached_property
    def folder(self) -> ModelFolder:
        if self.source is None:
            raise SetupError(
                f"out={self.kind} needs a model. Pass a folder or a Hugging Face id, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        return ModelFolder(self.source.folder)


class EngineArguments(argparse.ArgumentParser):
    """Parses what follows `--`."""

    def __init__(self, spec: EngineSpec) -> None:
        super().__init__(prog=f"out={spec.kind} --", add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}\n{self.format_usage().strip()}")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def positive_float(text: str) -> float:
    try:
        if 0 < float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
