"""`out=pytok:FILE` and `out=pystr:FILE` load an `async def generate(request)` from a user's file."""

import importlib.machinery
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path

from commutator.engines.python.function import Handler, TextFunctionEngine, TokenFunctionEngine
from commutator.engines.spec import EngineSpec
from commutator.protocol.errors import SetupError

_MODULE_NAME = "commutator_user_engine"


def load_token_engine(spec: EngineSpec) -> TokenFunctionEngine:
    return TokenFunctionEngine(_load_handler(spec), spec.model_name)


def load_text_engine(spec: EngineSpec) -> TextFunctionEngine:
    return TextFunctionEngine(_load_handler(spec))


def _load_handler(spec: EngineSpec) -> Handler:
    assert spec.target is not None
    path = Path(spec.target)
    # The arguments are left in place, since the file may read them at any time.
    sys.argv = [str(path), *_model_flags(spec), *spec.arguments]
    sys.path.insert(0, str(path.parent))
    loader = importlib.machinery.SourceFileLoader(_MODULE_NAME, str(path))
    module_spec = importlib.util.spec_from_loader(_MODULE_NAME, loader)
    assert module_spec is not None
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(module_spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise SetupError(f"{path} failed to load:\n{_users_traceback(error)}") from error
    generate = getattr(module, "generate", None)
    if not callable(generate) or not inspect.isasyncgenfunction(inspect.unwrap(generate)):
        raise SetupError(f"{path} must define `async def generate(request)`, which yields its outputs.")
    handler: Handler = generate
    return handler


def _model_flags(spec: EngineSpec) -> list[str]:
    flags = {
        "--model-path": (spec.source.gguf or spec.source.folder) if spec.source else None,
        "--model-name": spec.model_name,
        "--context-length": spec.context_length,
        "--kv-cache-block-size": spec.block_size,
    }
    return [part for flag, value in flags.items() if value is not None for part in (flag, str(value))]


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if frame.filename != __file__ and not frame.filename.startswith("<frozen")
    ]
    return "".join(report.format()).rstrip()
