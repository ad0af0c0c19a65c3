"""From parsed arguments to a LaunchConfig, refusing what contradicts itself."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from commutator.cli.parser import DEFAULT_HTTP_HOST, DEFAULT_HTTP_PORT, command_parser
from commutator.engines.registry import ENGINES
from commutator.engines.spec import DEFAULT_BLOCK_SIZE
from commutator.engines.torch.support import USE_VLLM
from commutator.frontend.http_server import HttpInput
from commutator.launch.config import BatchInput, Input, LaunchConfig, LocalEngine, StdinInput, TextInput
from commutator.pipeline.migration import DEFAULT_MIGRATION_LIMIT
from commutator.protocol.errors import SetupError
from commutator.router.router import RouterMode
from commutator.runtime.address import SCHEME, Endpoint, check_namespace
from commutator.runtime.stores.location import MEMORY
from commutator.worker.worker import Timeouts

_ENGINE_FLAGS = (
    "revision",
    "dtype",
    "context_length",
    "kv_cache_block_size",
    "workers",
    "gpus_per_worker",
    "worker_port",
    "worker_host",
    "advertise_host",
    "insecure_no_secret",
    "status_port",
    "stuck_timeout",
)


def interpret(command: str, arguments: list[str]) -> LaunchConfig:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags = command_parser(command).parse_intermixed_args(arguments[:split])
    engine_arguments = tuple(arguments[split + 1 :])
    words = [*flags.words, "in=http"] if command == "serve" else flags.words
    models = [word for word in words if not word.startswith(("in=", "out="))]
    model = _at_most_one("model", models if flags.model_path is None else [*models, flags.model_path])
    source = _input(_at_most_one("input", [word[3:] for word in words if word.startswith("in=")]), flags)
    engine = _at_most_one("engine", [word[4:] for word in words if word.startswith("out=")])

    output: LocalEngine | Endpoint | None
    if engine is not None and (engine == "dyn" or engine.startswith(SCHEME)):
        output = None if engine == "dyn" else Endpoint.parse(engine)
        _check_remote(source, flags, model, engine_arguments)
    else:
        output = _local_engine(engine or "torch", model, flags, engine_arguments)
    config = LaunchConfig(
        source,
        output,
        model_name=flags.model_name,
        router_mode=RouterMode(flags.router_mode or RouterMode.KV),
        migration_limit=DEFAULT_MIGRATION_LIMIT if flags.migration_limit is None else flags.migration_limit,
        timeouts=Timeouts(flags.drain_timeout or Timeouts.drain_s, flags.stuck_timeout or Timeouts.stuck_s),
        namespace=None if flags.namespace is None else check_namespace(flags.namespace),
        discovery=flags.discovery,
    )
    _check_discovery(config)
    return config


def _at_most_one(what: str, values: list[str]) -> str | None:
    if len(set(values)) > 1:
        raise SetupError(f"Give one {what}, not {' and '.join(map(repr, values))}.")
    return values[0] if values else None


def _refuse_flags(flags: Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(flags, name) is not None:
            raise SetupError(f"--{name.replace('_', '-')} has no effect {reason}.")


def _input(text: str | None, flags: Namespace) -> Input:
    on_terminal = sys.stdin is not None and sys.stdin.isatty()
    if text is None:
        text = "text" if on_terminal else "stdin"
    if text == "http":
        return _http_input(flags)
    _refuse_flags(flags, ("http_host", "http_port", "api_key", "tls_cert", "tls_key"), f"with in={text}. Use in=http")
    if text == "text":
        if not on_terminal:
            raise SetupError("in=text needs a terminal. For a pipe, use in=stdin.")
        return TextInput()
    if text == "stdin":
        return StdinInput()
    if text.startswith("batch:") and (path := text.removeprefix("batch:")):
        return BatchInput(Path(path).expanduser())
    if text.startswith(SCHEME):
        _refuse_flags(flags, ("router_mode", "migration_limit"), "on a worker. Give it to the frontend")
        return Endpoint.parse(text)
    raise SetupError(f"in={text} is not an input. Choose text, stdin, http, batch:FILE or dyn://NS.COMPONENT.ENDPOINT.")


def _http_input(flags: Namespace) -> HttpInput:
    api_key = os.environ.get("COMMUTATOR_API_KEY") if flags.api_key is None else flags.api_key
    if api_key is not None and not api_key.strip():
        # Most likely a variable that failed to expand. Serving without a key would be the wrong guess.
        raise SetupError("The API key is empty. Give one, or leave out both --api-key and COMMUTATOR_API_KEY.")
    if flags.tls_cert is None:
        _refuse_flags(flags, ("tls_key",), "without --tls-cert")
    elif not flags.tls_cert:
        raise SetupError("--tls-cert is empty. Give the certificate's file.")
    port = DEFAULT_HTTP_PORT if flags.http_port is None else flags.http_port
    return HttpInput(
        flags.http_host or DEFAULT_HTTP_HOST, port, api_key and api_key.strip(), flags.tls_cert, flags.tls_key
    )


def _check_remote(source: Input, flags: Namespace, model: str | None, engine_arguments: tuple[str, ...]) -> None:
    if isinstance(source, Endpoint):
        raise SetupError("A worker (in=dyn://…) needs an engine of its own, such as out=torch.")
    if model is not None or engine_arguments:
        raise SetupError("With out=dyn the workers hold the models. Give MODEL and engine arguments to them.")
    _refuse_flags(flags, _ENGINE_FLAGS, "with out=dyn. Give it to the workers")
    if isinstance(source, HttpInput):
        _refuse_flags(flags, ("model_name",), "with in=http out=dyn. Give it to the workers")


def _local_engine(text: str, model: str | None, flags: Namespace, arguments: tuple[str, ...]) -> LocalEngine:
    name, _, file = text.partition(":")
    kind = ENGINES.get(name)
    if kind is None or kind.takes_file != bool(file):
        known = ", ".join(name + ":FILE" * kind.takes_file for name, kind in ENGINES.items())
        raise SetupError(f"This version has no engine out={text}. Choose {known}, dyn or dyn://NS.COMPONENT.ENDPOINT.")
    path = Path(file).expanduser().absolute()
    if file and not path.is_file():
        raise SetupError(f"There is no file {file}. It should define `async def generate(request)`.")
    if name != "torch":
        _refuse_flags(flags, ("dtype",), f"with out={name}")
    elif (flags.gpus_per_worker or 0) > 1:
        raise SetupError(f"The built-in engine cannot spread a model over several GPUs. {USE_VLLM}")
    if max(flags.worker_port or 0, flags.status_port or 0) + (flags.workers or 1) > 65536:
        raise SetupError("Workers count up from --worker-port and --status-port, and would pass 65535.")
    return LocalEngine(
        kind=name,
        file=str(path) if file else None,
        model=model,
        revision=flags.revision,
        context_length=flags.context_length,
        block_size=flags.kv_cache_block_size or DEFAULT_BLOCK_SIZE,
        dtype=flags.dtype or "auto",
        arguments=arguments,
        workers=flags.workers,
        gpus_per_worker=flags.gpus_per_worker,
        worker_host=flags.worker_host or None,
        worker_port=flags.worker_port or 0,
        advertise_host=flags.advertise_host or None,
        insecure=bool(flags.insecure_no_secret),
        status_port=flags.status_port,
    )


def _check_discovery(config: LaunchConfig) -> None:
    for side in (config.input, config.output):
        if isinstance(side, Endpoint) and config.namespace not in (None, side.namespace):
            raise SetupError(f"--namespace {config.namespace} contradicts {side}. Leave the flag out.")
    engine = config.output
    one_process = (
        isinstance(engine, LocalEngine)
        and not isinstance(config.input, Endpoint)
        and engine.workers in (None, 1)
        and engine.gpus_per_worker is None
    )
    if config.discovery == MEMORY and not one_process:
        raise SetupError(
            "--discovery memory works within one process, so not with dyn, --workers or --gpus-per-worker. "
            "Leave it out."
        )
