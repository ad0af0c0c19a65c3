"""What an engine is told when it starts."""

import argparse
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn

from commutator.model.folder import ModelFolder
from commutator.model.gguf.folder import folder_for_gguf
from commutator.model.source import ModelSource
from commutator.protocol.errors import SetupError
from commutator.protocol.messages import Role
from commutator.runtime.network import Listening

DEFAULT_BLOCK_SIZE = 16
# The API key of an engine that already runs.
ENGINE_KEY_VARIABLE = "COMMUTATOR_ENGINE_API_KEY"


@dataclass(frozen=True)
class EngineSpec:
    kind: str
    model_name: str
    # The FILE of `pytok:FILE` and `pystr:FILE`, or the URL of an engine that already runs.
    target: str | None = None
    source: ModelSource | None = None
    # What an OpenAI-compatible server calls the model.
    remote_model: str | None = None
    context_length: int | None = None
    block_size: int = DEFAULT_BLOCK_SIZE
    # Unless the user chose one, other projects' engines pick the size that suits their kernels.
    block_size_chosen: bool = False
    dtype: str = "auto"
    trust_remote_code: bool = False
    # A file to use in place of the model's own template.
    chat_template: str | None = None
    # None leaves the choice to the chat template.
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    # `--gpus-per-worker`, if it was given.
    gpus: int | None = None
    # From `--extra-engine-args`, and what followed `--` on the command line.
    arguments: tuple[str, ...] = ()
    # This worker's part of the machine's memory, and of its GPU's.
    host_memory_share: float = 1.0
    gpu_memory_share: float = 1.0
    role: Role = "aggregated"
    # It also runs the model's image or audio encoder.
    encodes: bool = False
    # Where other workers reach it.
    listening: Listening = Listening()  # noqa: RUF009
    # Among the workers that one command starts.
    index: int = 0

    @property
    def model(self) -> ModelSource:
        if self.source is None:
            raise SetupError(
                f"out={self.kind} needs a model. Pass a folder, a GGUF file or a Hugging Face id, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        return self.source

    @property
    def gpu_memory_fraction(self) -> float | None:
        """For an engine that by default takes nearly all of a card. None when the card is its own."""
        return round(0.85 * self.gpu_memory_share, 3) if self.gpu_memory_share < 1 or self.encodes else None

    @cached_property
    def folder(self) -> ModelFolder:
        return ModelFolder(
            folder_for_gguf(self.model.gguf) if self.model.gguf else self.model.folder,
            self.trust_remote_code,
            self.chat_template,
        )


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
