"""Each family against transformers, on small random models."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from commutator.engines.registry import prepare_engine
from commutator.engines.torch.support import MODEL_TYPES
from commutator.model.source import ModelSource
from tests.support import gguf_models
from tests.support.engines import spec_for
from tests.support.families import FAMILIES
from tests.support.kernels import ON_GPU, PROMPT, load_model, prompt_logits
from tests.support.models import write_random_model, write_tiny_folder
from tests.support.oracle import assert_equal_to_transformers, reference_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")

LENGTHS = (1, 2, 5, 15, 16, 17, 31, 33, 47, 50, 90, 200)
# The interpreter cannot multiply matrices in bfloat16.
HALF = "bfloat16" if ON_GPU else "float16"


def write_family(path, name):
    model_type, options = FAMILIES[name]
    return write_random_model(path, model_type, **options)


def logits_of(reference):
    with torch.no_grad():
        return reference(torch.tensor([PROMPT])).logits[0].float()


def assert_logits(found, expected, tolerance=3e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def typical_error(found, expected):
    """The median over tokens, since rounding can tip a token's choice between two experts."""
    return float(((found - expected).std(1) / expected.std(1)).median())


def test_every_accepted_family_is_tested():
    assert {model_type for model_type, _ in FAMILIES.values()} == set(MODEL_TYPES)


@pytest.mark.parametrize("name", FAMILIES)
async def test_greedy_output_equals_transformers(tmp_path, name):
    rng = random.Random(0)
    prompts = [rng.choices(range(256), k=length) for length in LENGTHS]
    await assert_equal_to_transformers(ModelSource.find(str(write_family(tmp_path, name))), prompts, 24)


@pytest.mark.usefixtures("triton_here")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_set_of_kernels_gives_transformers_logits(tmp_path, name):
    expected = logits_of(reference_model(write_family(tmp_path, name)))
    for kernels in ("cpu", "torch", "triton"):
        assert_logits(prompt_logits(tmp_path, "--kernels", kernels, dtype="float32"), expected)


@pytest.mark.usefixtures("triton_here")
@pytest.mark.parametrize("kernels", ["cpu", "torch", "triton"])
@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_16_bits_are_as_close_as_transformers_own(tmp_path, name, kernels):
    reference = reference_model(write_family(tmp_path, name))
    expected = logits_of(reference)
    rounding = typical_error(logits_of(reference.to(getattr(torch, HALF))), expected)
    assert 0 < typical_error(prompt_logits(tmp_path, "--kernels", kernels, dtype=HALF), expected) < 2 * rounding


@pytest.mark.parametrize("name", ["llama", "gpt2", "gpt_oss"])
def test_int8_takes_about_half_of_16_bits_and_stays_close(tmp_path, name):
    expected, flags = logits_of(reference_model(write_family(tmp_path, name))), ("--quantization", "int8")
    assert 0 < typical_error(prompt_logits(tmp_path, *flags), expected) < 0.1
    sizes = [load_model(tmp_path, *own, dtype="float16").architecture.weight_bytes for own in (flags, ())]
    assert sizes[0] == sizes[1] * 17 // 32


@pytest.mark.parametrize("model_type", gguf_models.FAMILIES)
def test_a_gguf_gives_the_logits_of_the_model_it_was_made_from(tmp_path, model_type):
    folder = write_random_model(tmp_path / "model", model_type, **gguf_models.FAMILIES[model_type])
    file = gguf_models.write_gguf(folder, tmp_path / "model.gguf")
    prepare_engine(spec_for("torch", file))
    assert_logits(prompt_logits(file, dtype="float32"), logits_of(reference_model(folder)), 1e-3)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_a_narrow_gguf_runs_at_its_stored_width(tmp_path, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 288, "initializer_range": 0.1}
    file = gguf_models.write_gguf(write_random_model(tmp_path / "model", **sizes), tmp_path / "model.gguf", kind)
    assert typical_error(prompt_logits(file), logits_of(gguf_models.model_from_gguf(file))) < (
        0.05 if ON_GPU else 0.005
    )
    assert load_model(file).architecture.weight_bytes < 1.1 * file.stat().st_size


def test_gpt_oss_runs_in_mxfp4_as_it_is_published(tmp_path):
    reference = reference_model(write_family(tmp_path, "gpt_oss"))
    file, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
        reference.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    save_file(tensors, file)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}))
    prepare_engine(spec_for("torch", tmp_path))
    assert typical_error(prompt_logits(tmp_path, "--kernels", "cpu"), logits_of(reference)) < 0.005


def test_experts_that_are_stored_in_one_tensor_give_the_same_logits(tmp_path):
    expected = prompt_logits(write_family(tmp_path, "mixtral"))
    save_file(reference_model(tmp_path).state_dict(), tmp_path / "joined")
    (tmp_path / "joined").replace(tmp_path / "model.safetensors")
    assert torch.equal(prompt_logits(tmp_path), expected)


def test_gemma_3_with_a_vision_tower_serves_text(tmp_path):
    text = AutoConfig.from_pretrained(write_family(tmp_path / "text", "gemma3")).to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, initializer_range=0.3)
    reference = AutoModelForImageTextToText.from_config(config).eval()
    reference.save_pretrained(write_tiny_folder(tmp_path / "whole"))
    prepare_engine(spec_for("torch", tmp_path / "whole"))
    assert_logits(prompt_logits(tmp_path / "whole", dtype="float32"), logits_of(reference))


def test_gemma_3s_config_may_leave_out_its_defaults(tmp_path):
    config = write_tiny_folder(tmp_path) / "config.json"
    config.write_text(json.dumps({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}))
    folder, expected = spec_for("torch", tmp_path).folder, AutoConfig.from_pretrained(tmp_path).text_config
    assert (folder.vocab_size, folder.context_length(None)) == (expected.vocab_size, expected.max_position_embeddings)
