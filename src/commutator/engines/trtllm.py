"""`out=trtllm` starts `trtllm-serve`, and attaches to its OpenAI API."""

from commutator.engines.common.arguments import Arguments, Style
from commutator.engines.common.servers.process import LOOPBACK, ServerProcess, choose_address, find_program
from commutator.engines.openai_server import OpenAiServer
from commutator.engines.spec import EngineSpec

_PROGRAM = "trtllm-serve"
_ADVICE = "Install TensorRT-LLM as NVIDIA describes, or use its container image."


class _TrtLlm(OpenAiServer):
    # Unlike the list of models, this route fails once the executor has.
    check_path = "/health"


def prepare(spec: EngineSpec) -> None:
    find_program(_PROGRAM, _ADVICE)
    # A folder may hold a built engine instead of weights.
    if spec.model.repository:
        spec.model.fetch_weights()


def load(spec: EngineSpec) -> OpenAiServer:
    given = Arguments(spec.arguments)
    port, address = choose_address(given)
    splits_otherwise = given.has("pp_size|pipeline_parallel_size|cp_size|context_parallel_size")
    defaults = {
        "host": LOOPBACK,
        "port": port,
        "max_seq_len": spec.context_length,
        "tp_size|tensor_parallel_size": None if splits_otherwise else spec.gpus or None,
        "kv_cache_free_gpu_memory_fraction|free_gpu_memory_fraction": spec.gpu_memory_fraction,
        "trust_remote_code": spec.trust_remote_code,
    }
    command = [find_program(_PROGRAM, _ADVICE), spec.model.folder, *given.over(defaults, Style.UNDERSCORES)]
    return _TrtLlm(f"http://{address}", ServerProcess(_PROGRAM, command), None)
