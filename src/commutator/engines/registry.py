"""The engines that `out=` can name."""

import importlib
import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from commutator.engines.common.arguments import Style
from commutator.engines.common.encoding import NoEngine, prepare_encoding
from commutator.engines.common.servers.process import find_program
from commutator.engines.llamacpp import program as llamacpp
from commutator.engines.spec import EngineSpec
from commutator.protocol.engine import Engine
from commutator.protocol.errors import CannotRun, SetupError, missing_extra


@dataclass(frozen=True)
class EngineKind:
    """Functions are named as `module.function`, so that an engine's libraries load only where it runs."""

    load: str
    # Runs once, before any worker starts: refuses what cannot work, and downloads what all workers need.
    # It returns the spec if it has something to add to it.
    prepare: str | None = None
    # What follows its name in `out=`.
    target: Literal["", ":FILE", "://HOST:PORT"] = ""
    # An extra, then the modules that show it is installed.
    needs: tuple[str, ...] = ()
    takes_text: bool = False
    reads_gguf: bool = False
    # Another project's engine decides on its own context length, and may use several GPUs.
    foreign: bool = False
    # It starts processes that only a supervisor can be sure to end.
    forks: bool = False
    # It can prefill and decode on separate workers.
    splits: bool = False
    takes_embeddings: bool = False
    style: Style = Style.PLAIN
    unused_flags: tuple[str, ...] = ("dtype",)


_SET_WHERE_IT_RUNS = ("dtype", "context_length", "kv_cache_block_size", "workers", "gpus_per_worker")
_GRPC = ("grpc", "grpc", "google.protobuf", "zmq")

ENGINES = {
    "torch": EngineKind(
        "torch.load.load", "torch.support.prepare", reads_gguf=True, splits=True, takes_embeddings=True, unused_flags=()
    ),
    "vllm": EngineKind(
        "vllm.in_process.load",
        needs=("vllm", "vllm"),
        foreign=True,
        forks=True,
        splits=True,
        takes_embeddings=True,
        style=Style.NEGATING,
        unused_flags=(),
    ),
    "vllm-rs": EngineKind(
        "vllm.rust_frontend.load",
        "vllm.rust_frontend.prepare",
        needs=_GRPC,
        foreign=True,
        style=Style.NEGATING,
        unused_flags=(),
    ),
    "sglang": EngineKind("sglang.load", needs=("sglang", "sglang", "zmq"), foreign=True, splits=True, unused_flags=()),
    "trtllm": EngineKind(
        "trtllm.load",
        "trtllm.prepare",
        takes_text=True,
        foreign=True,
        style=Style.UNDERSCORES,
        unused_flags=("dtype", "kv_cache_block_size"),
    ),
    "llamacpp": EngineKind(
        "llamacpp.launch.load",
        "llamacpp.launch.prepare",
        # Its own `prepare` reads the vocabulary, and falls back on text if that cannot be done.
        takes_text=True,
        reads_gguf=True,
        foreign=True,
        style=Style.NEGATING,
        unused_flags=("dtype", "kv_cache_block_size"),
    ),
    "mistralrs": EngineKind(
        "mistralrs.MistralRs",
        "mistralrs.prepare",
        needs=("mistralrs", "mistralrs"),
        takes_text=True,
        reads_gguf=True,
        foreign=True,
        unused_flags=("context_length", "kv_cache_block_size"),
    ),
    "http": EngineKind(
        "openai_server.attach",
        "openai_server.prepare",
        "://HOST:PORT",
        takes_text=True,
        # Here MODEL is only a name, and llama-server names a model after its file.
        reads_gguf=True,
        unused_flags=(*_SET_WHERE_IT_RUNS, "revision", "trust_remote_code"),
    ),
    "grpc": EngineKind(
        "vllm.grpc_server.attach",
        "vllm.grpc_server.prepare",
        "://HOST:PORT",
        needs=_GRPC,
        foreign=True,
        unused_flags=_SET_WHERE_IT_RUNS,
    ),
    "sim": EngineKind("sim.load", splits=True, reads_gguf=True),
    "echo_core": EngineKind("echo.TokenEcho", reads_gguf=True),
    "echo_full": EngineKind("echo.TextEcho", takes_text=True, reads_gguf=True),
    "pytok": EngineKind("python.file.load_token_engine", target=":FILE", reads_gguf=True),
    "pystr": EngineKind("python.file.load_text_engine", target=":FILE", takes_text=True, reads_gguf=True),
}
# With no `out=`, these are offered what the built-in engine refuses. Those that run the most models come first.
FOLDER_FALLBACKS = ("vllm", "sglang", "mistralrs")
GGUF_FALLBACKS = ("llamacpp", "mistralrs")


def is_installed(name: str) -> bool:
    if name != "llamacpp":
        return all(map(_has_module, ENGINES[name].needs[1:]))
    try:
        return bool(find_program(llamacpp.PROGRAM, llamacpp.HOW_TO_INSTALL))
    except SetupError:
        return False


def how_to_install(name: str) -> str:
    return llamacpp.HOW_TO_INSTALL if name == "llamacpp" else str(missing_extra(f"out={name}", ENGINES[name].needs[0]))


def prepare_engine(spec: EngineSpec) -> EngineSpec:
    kind = ENGINES[spec.kind]
    if spec.role != "encode" and not all(map(_has_module, kind.needs[1:])):
        raise missing_extra(f"out={spec.kind}", kind.needs[0])
    if spec.kind == "torch" and spec.model.gguf and not spec.folder.has_tokenizer:
        raise CannotRun(spec.model.name, "its kind of tokenizer is not known here", gguf=True)
    # A server that already runs can say which model it has.
    if not kind.takes_text and (spec.source or kind.target != "://HOST:PORT"):
        spec.folder.check()
        if not kind.foreign:
            spec.folder.context_length(spec.context_length)
    if kind.prepare and spec.role != "encode":
        spec = _call(kind.prepare, spec) or spec
    if spec.encodes:
        spec = prepare_encoding(spec)
    return spec if spec.model_name else replace(spec, model_name=_default_name(spec))


def load_engine(spec: EngineSpec) -> Engine[Any, Any]:
    engine: Engine[Any, Any] = NoEngine() if spec.role == "encode" else _call(ENGINES[spec.kind].load, spec)
    return engine


def _default_name(spec: EngineSpec) -> str:
    if spec.source:
        return spec.source.name
    return spec.remote_model or (Path(spec.target).stem if spec.target else spec.kind)


def _has_module(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _call(name: str, spec: EngineSpec) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(importlib.import_module(f"commutator.engines.{module}"), function)(spec)
