"""The commands and their flags."""

import argparse
from collections.abc import Callable

from commutator.engines.spec import DEFAULT_BLOCK_SIZE, positive_float, positive_int
from commutator.model.folder import NO_PARSER
from commutator.model.parsing.parser import REASONING_PARSERS, TOOL_PARSERS
from commutator.pipeline.migration import DEFAULT_MIGRATION_LIMIT
from commutator.planner.policy import Goals, Size
from commutator.router.router import RouterMode
from commutator.router.split import SplitMode
from commutator.worker.worker import Timeouts

DEFAULT_HTTP_HOST = "127.0.0.1"
DEFAULT_HTTP_PORT = 8000

_RUN_HELP = """\
inputs:
  in=text                chat in the terminal (the default on a terminal)
  in=stdin               answer the prompt on standard input (the default when piped)
  in=http                serve the OpenAI API
  in=batch:FILE          answer each line of a JSON Lines file
  in=dyn://NS.COMP.NAME  be a worker for frontends that run elsewhere

engines:
  out=torch              the built-in engine (the default)
  out=vllm               vLLM
  out=vllm-rs            vLLM behind its Rust frontend, over gRPC
  out=sglang             SGLang
  out=trtllm             TensorRT-LLM
  out=llamacpp           llama.cpp (the default for a .gguf, if it is installed)
  out=mistralrs          mistral.rs
  out=http://HOST:PORT   an OpenAI-compatible server that already runs; repeat it for several
  out=grpc://HOST:PORT   a vLLM gRPC server that already runs; repeat it for several
  out=sim                the built-in engine's scheduler, with simulated timing and no weights
  out=echo_core          answer with the templated prompt
  out=echo_full          answer with the last message; needs no model
  out=pytok:FILE         your own Python engine, on token ids
  out=pystr:FILE         your own Python engine, on OpenAI requests; needs no model
  out=dyn                every discovered model
  out=dyn://NS.COMP.NAME the workers of one endpoint
"""


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _port(text: str) -> int:
    if whole_number(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port from 0 to 65535")
    return int(text)


def size_from(least: int) -> Callable[[str], Size]:
    """For a count of at least `least`, or MIN:MAX."""

    def size(text: str) -> Size:
        low, colon, high = text.partition(":")
        found = Size(whole_number(low), whole_number(high if colon else low))
        if found.most < max(found.least, 1 if colon else least):
            raise argparse.ArgumentTypeError(f"{text!r} is neither a count from {least} nor a range such as 0:4")
        return found

    return size


def add_goal_flags(add: Callable[..., object]) -> None:
    add("--ttft-ms", type=positive_int, metavar="MS", help=f"goal for the first token (default: {Goals.ttft_ms})")
    add("--itl-ms", type=positive_int, metavar="MS", help=f"goal between tokens, on average (default: {Goals.itl_ms})")


def goals_of(flags: argparse.Namespace) -> Goals:
    return Goals(flags.ttft_ms or Goals.ttft_ms, flags.itl_ms or Goals.itl_ms)


def add_discovery_flag(add: Callable[..., object]) -> None:
    add(
        "--discovery",
        metavar="STORE",
        help="memory, file:DIR, etcd://HOST:PORT or nats://HOST:PORT (default: a folder)",
    )


def add_model_flags(add: Callable[..., object]) -> None:
    """Those that decide how a model's files are read."""
    add("--revision", metavar="REV", help="a branch, tag or commit on Hugging Face")
    add("--trust-remote-code", action="store_true", default=None, help="run the Python code that comes with the model")
    add("--chat-template", metavar="FILE", help="a Jinja file to use in place of the model's own")
    for flag, names in (("--tool-call-parser", TOOL_PARSERS), ("--reasoning-parser", REASONING_PARSERS)):
        choices = (*names, NO_PARSER)
        add(flag, choices=choices, metavar="NAME", help=f"{', '.join(choices)} (default: from the chat template)")


def command_parser(command: str) -> argparse.ArgumentParser:
    """Flags default to None, so that one given where it has no effect can be refused."""
    words = "MODEL" if command == "serve" else "[in=INPUT] [out=ENGINE] [MODEL]"
    parser = argparse.ArgumentParser(
        prog=f"commutator {command}",
        usage=f"%(prog)s {words} [options] [-- ENGINE ARGUMENTS]",
        description="MODEL is a Hugging Face id, a folder or a GGUF file."
        + (" `serve` is short for `run in=http`." if command == "serve" else ""),
        epilog=_RUN_HELP if command == "run" else _RUN_HELP[_RUN_HELP.index("engines:") :],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", help=argparse.SUPPRESS)

    add = parser.add_argument_group("model").add_argument
    add("--model-path", metavar="MODEL", help="another way to give MODEL")
    add("--model-name", metavar="NAME", help="the name that clients use (default: the id, or the folder's name)")
    add_model_flags(add)
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], help="auto follows the model's weights")
    add("--extra-engine-args", metavar="FILE", help="engine arguments as a JSON object; those after -- win")
    add("--context-length", type=positive_int, metavar="N", help="prompt plus answer (default: the model's own)")
    add("--kv-cache-block-size", type=positive_int, metavar="N", help=f"in tokens (default: {DEFAULT_BLOCK_SIZE})")

    add = parser.add_argument_group("frontend").add_argument
    add("--http-host", metavar="HOST", help=f"default: {DEFAULT_HTTP_HOST}")
    add("--http-port", type=_port, metavar="PORT", help=f"default: {DEFAULT_HTTP_PORT}; 0 picks a free one")
    add("--api-key", metavar="KEY", help="require this key of clients (default: COMMUTATOR_API_KEY)")
    add("--tls-cert", metavar="FILE", help="serve HTTPS with this PEM certificate")
    add("--tls-key", metavar="FILE", help="its key, if that is in a file of its own")
    add(
        "--migration-limit",
        type=whole_number,
        metavar="N",
        help=f"lost workers that a request outlives (default: {DEFAULT_MIGRATION_LIMIT})",
    )
    add("--frontend-workers", type=positive_int, metavar="N", help="processes that share the port (default: 1)")
    add("--dynamo-metrics", action="store_true", default=None, help="also give metrics under Dynamo's names")
    add_goal_flags(add)
    add("--router-mode", choices=[mode.value for mode in RouterMode], help="default: kv")
    add("--split", choices=[mode.value for mode in SplitMode], help="when to use a prefill worker (default: auto)")
    add("--allow-media", action="append", metavar="PLACE", help="a private host, network or file:DIR for media URLs")

    add = parser.add_argument_group("workers").add_argument
    add(
        "--workers", type=size_from(1), metavar="N", help="worker processes (default: 1), or MIN:MAX to follow the load"
    )
    add("--prefill-workers", type=size_from(0), metavar="N", help="further workers that only compute prompts")
    add("--encode-workers", type=whole_number, metavar="N", help="further workers that only encode images or audio")
    add("--disaggregation-mode", choices=["prefill", "decode", "encode"], help="the role of --workers in a cluster")
    add("--gpus-per-worker", type=whole_number, metavar="N", help="default: 1 if there are GPUs; 0 keeps to the CPU")
    add("--worker-port", type=_port, metavar="PORT", help="the first worker's port (default: any free one)")
    add(
        "--worker-host", metavar="HOST", help="where workers listen (default: 127.0.0.1); others need COMMUTATOR_SECRET"
    )
    add("--advertise-host", metavar="HOST", help="the address that frontends dial (default: detected)")
    add("--insecure-no-secret", action="store_true", default=None, help="admit anyone who can reach --worker-host")
    add("--status-port", type=positive_int, metavar="PORT", help="the first worker's /live, /health and /metrics")
    add(
        "--stuck-timeout", type=positive_float, metavar="S", help=f"end a silent engine (default: {Timeouts.stuck_s:g})"
    )

    add = parser.add_argument_group("cluster").add_argument
    add("--namespace", metavar="NAME", help="share workers under this name (default: they are private to this command)")
    add_discovery_flag(add)
    add(
        "--drain-timeout",
        type=positive_float,
        metavar="S",
        help=f"to finish after SIGTERM (default: {Timeouts.drain_s:g})",
    )
    return parser
