"""The memory plan, for real models' shapes on cards that need not be here."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from commutator.engines.registry import load_engine
from commutator.engines.torch.architecture import ArchitectureReader
from commutator.engines.torch.kernels.interface import StepLimits
from commutator.engines.torch.kernels.reference import ReferenceKernels
from commutator.engines.torch.kernels.triton.kernels import TritonKernels
from commutator.engines.torch.memory import MemoryPlan
from commutator.engines.torch.weights import Stored
from commutator.protocol.errors import SetupError
from tests.support.engines import spec_for
from tests.support.models import write_random_model

GIB = 1 << 30
CUDA = torch.device("cuda")
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"vocab_size": 128256, "max_position_embeddings": 131072}
QWEN3_4B = {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
QWEN3_4B |= {"vocab_size": 151936, "max_position_embeddings": 262144, "tie_word_embeddings": True}


def plan_for(sizes, kernels, card_gib):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes, **HEADS))
    checkpoint = {
        name: Stored(tuple(one.shape), torch.bfloat16, lambda a, b, one=one: torch.ones(b - a, one.shape[-1]))
        for name, one in model.named_parameters()
    }
    architecture = ArchitectureReader(model, checkpoint, lambda stored: stored.format, torch.device("cpu")).read("here")
    assert architecture.weight_bytes == pytest.approx(2 * model.num_parameters(), rel=1e-3)
    limits = StepLimits(4096, 256, sizes["max_position_embeddings"], 16)
    return MemoryPlan(architecture, kernels, limits, int(card_gib * GIB))


@pytest.mark.parametrize(
    "kernels",
    [ReferenceKernels(CUDA, torch.bfloat16), TritonKernels(CUDA, torch.bfloat16, None)],
    ids=["torch", "triton"],
)
# What an L4 and a T4 offer of their 24 GB and 16 GB.
@pytest.mark.parametrize(("sizes", "card_gib"), [(LLAMA_8B, 22.0), (QWEN3_4B, 14.5)], ids=["llama", "qwen"])
def test_a_model_whose_full_context_would_not_fit_gets_a_shorter_one(sizes, card_gib, kernels):
    plan = plan_for(sizes, kernels, card_gib)
    blocks = plan.cache_blocks(None)
    assert 8192 < 16 * blocks < sizes["max_position_embeddings"]
    assert plan.cache_blocks(blocks) == blocks
    with pytest.raises(SetupError, match=f"does not fit.*at most {blocks} --kv-cache-blocks"):
        plan.cache_blocks(blocks + 1)


def test_a_model_that_does_not_fit_is_refused_before_its_weights_are_loaded(tmp_path, monkeypatch):
    monkeypatch.delattr("commutator.engines.torch.load.Model")
    with pytest.raises(SetupError, match=r"does not fit.*--quantization int8.*out=vllm"):
        load_engine(spec_for("torch", write_random_model(tmp_path), host_memory_share=1e-6, gpu_memory_share=1e-6))
