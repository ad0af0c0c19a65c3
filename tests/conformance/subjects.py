"""How each engine is started for the conformance suite, and what it can do."""

import os
import shlex
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.hub import IM_END
from tests.support.models import SMOLLM

# `make test-engines` fills it.
PEERS = Path(__file__).parents[2] / ".peers"
STAND_INS = Path(__file__).parent / "stand_ins"
GGUF = PEERS / "smollm2.gguf"
CONTEXT = 2048

MODEL = frozenset(
    {"model", "instructed", "repetition", "seed", "logprobs", "schema", "min_tokens", "limit", "completions", "endless"}
)
TOKENS = MODEL | {"tokens", "cached"}

VLLM_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "PYTHONDONTWRITEBYTECODE": ""}
VLLM_ARGUMENTS = "--enforce-eager --block-size 32 --kv-cache-memory-bytes 536870912"
SGLANG_ARGUMENTS = "--device cpu --attention-backend torch_native --sampling-backend pytorch --max-total-tokens 8192"
SGLANG_ARGUMENTS += " --sleep-on-idle"
_FLOAT32 = f"{SMOLLM} --dtype float32 --context-length {CONTEXT}"
_SUPPLIED = f"{{model}} --context-length {CONTEXT}"


@dataclass(frozen=True)
class Facts:
    """What transformers says of a model, in float32."""

    # The tokens for " banana" and the end of a turn.
    banana: int
    end: int
    # Of the answer to "What is the capital of France?".
    first_tokens: tuple[str, ...]
    first_logprob: float


_SMOLLM_FACTS = Facts(21285, 2, ("The", " capital", " of"), -0.1849)
_GPT2_FACTS = Facts(25996, IM_END, ("What", " is", " the"), -1.1000)


@dataclass(frozen=True)
class Subject:
    name: str
    arguments: str
    can: frozenset[str]
    # The environment under PEERS that has the engine. Without one, it runs in CI.
    peer: str | None = None
    # A server to start first. `{port}` stands for its port, here and in `arguments`.
    server: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    # The fixture that supplies its model. `{model}` stands for that folder, in `arguments` and `server`.
    fixture: str | None = None

    def supplied(self, request):
        """With its model's folder filled in. It skips the test if that model's download is refused."""
        if not self.fixture:
            return self
        folder = shlex.quote(request.getfixturevalue(self.fixture).folder)
        server = self.server and self.server.replace("{model}", folder)
        return replace(self, arguments=self.arguments.replace("{model}", folder), server=server)

    @property
    def facts(self):
        return _SMOLLM_FACTS if self.peer or self.fixture == "smollm" else _GPT2_FACTS

    @property
    def bin(self):
        return PEERS / self.peer / "bin" if self.peer else Path(sys.executable).parent

    def variables(self):
        folders = [self.bin, PEERS / "llamacpp" / "bin", STAND_INS, os.environ["PATH"]]
        return {"PATH": os.pathsep.join(map(str, folders)), **self.environment}


_ECHO = shlex.quote(str(STAND_INS / "echo_engine.py"))
_SCRIPTED = frozenset({"limit", "completions", "tokens"})

SUBJECTS = [
    Subject("torch", f"{_SUPPLIED} --dtype float32", TOKENS - {"instructed"}, fixture="chat_gpt2_with_weights"),
    Subject("torch-smollm", f"{_SUPPLIED} --dtype float32", TOKENS, fixture="smollm"),
    Subject("sim", f"out=sim {_SUPPLIED}", _SCRIPTED | {"endless", "cached", "min_tokens"}, fixture="chat_gpt2"),
    Subject("echo_core", f"out=echo_core {_SUPPLIED}", _SCRIPTED, fixture="chat_gpt2"),
    Subject("echo_full", "out=echo_full", frozenset()),
    Subject("pytok", f"out=pytok:{_ECHO} {_SUPPLIED}", _SCRIPTED, fixture="chat_gpt2"),
    Subject(
        "http",
        "out=http://127.0.0.1:{port}/v1",
        frozenset({"limit", "completions", "endless", "min_tokens"}),
        server=f"commutator serve out=sim {_SUPPLIED} --discovery memory --http-port {{port}}",
        fixture="chat_gpt2",
    ),
    Subject(
        "trtllm-stand-in",
        f"out=trtllm {_SUPPLIED}",
        frozenset({"limit", "completions", "endless", "min_tokens"}),
        fixture="chat_gpt2",
    ),
    Subject("vllm", f"out=vllm {_FLOAT32} -- {VLLM_ARGUMENTS}", TOKENS, "vllm", environment=VLLM_ENVIRONMENT),
    Subject("vllm-rs", f"out=vllm-rs {_FLOAT32} -- {VLLM_ARGUMENTS}", TOKENS, "vllm", environment=VLLM_ENVIRONMENT),
    Subject(
        "grpc",
        "out=grpc://127.0.0.1:{port}",
        TOKENS,
        "vllm",
        f"vllm-rs serve {SMOLLM} --port 0 --grpc-port {{port}} --max-model-len {CONTEXT} --dtype float32 "
        + VLLM_ARGUMENTS,
        VLLM_ENVIRONMENT | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"},
    ),
    Subject(
        "sglang",
        f"out=sglang {_FLOAT32} -- {SGLANG_ARGUMENTS}",
        # Its seeded sampling is a GPU kernel.
        TOKENS - {"seed"},
        "sglang",
        environment={"PYTHONPATH": str(STAND_INS / "for_sglang")},
    ),
    Subject("llamacpp", f"{GGUF} --context-length {CONTEXT}", TOKENS, "vllm"),
    Subject(
        "http-llama-server",
        "out=http://127.0.0.1:{port}",
        # Neither is in OpenAI's API, and this server ignores them.
        MODEL - {"min_tokens", "repetition"},
        "vllm",
        f"llama-server -m {GGUF} --port {{port}} -c {4 * CONTEXT} -np 4",
    ),
    Subject(
        "mistralrs", f"out=mistralrs {SMOLLM} --dtype float32", MODEL - {"seed", "min_tokens", "completions"}, "vllm"
    ),
]
