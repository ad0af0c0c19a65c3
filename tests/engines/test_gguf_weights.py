import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from commutator.engines.torch.gguf.blocks import FORMATS
from commutator.engines.torch.gguf.names import gguf_refusal
from commutator.engines.torch.gguf.weights import open_gguf
from commutator.engines.torch.weights import Quantization, widen
from commutator.model.gguf.file import BLOCKS
from commutator.model.gguf.folder import folder_for_gguf
from commutator.model.source import ModelSource
from commutator.protocol.errors import CannotRun, SetupError
from tests.support.gguf_models import FAMILIES, model_from_gguf, write_gguf
from tests.support.gguf_quants import Type
from tests.support.models import write_random_model

SIZES = {
    "context_length": 64,
    "embedding_length": 32,
    "feed_forward_length": 64,
    "block_count": 1,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
NORM = {"output_norm.weight": np.ones(32, np.float32)}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def write_raw(tmp_path):
    def write(tensors, architecture="llama", kind=None, **metadata):
        writer = gguf.GGUFWriter(tmp_path / "raw.gguf", architecture)
        for key, value in (SIZES | metadata).items():
            if value is not None:
                writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
        writer.add_token_list(["a", "b"])
        for name, tensor in tensors.items():
            writer.add_tensor(name, tensor, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return tmp_path / "raw.gguf"

    return write


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its rows are long enough for K-quants."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "attention_bias": True}
    return write_random_model(tmp_path_factory.mktemp("llama"), **sizes)


def values_of(path):
    return {name: stored.whole() for name, stored in open_gguf(path).items()}


def random_rows(kind, count, columns):
    """Every bit is random, except that the floats among them are kept in a range that weights have."""
    random = np.random.default_rng(0)
    if BLOCKS[kind].values == 1:
        return gguf.quants.quantize(random.normal(size=(count, columns)).astype(np.float32), Type[kind]).view(np.uint8)
    blocks = random.integers(0, 256, (count * columns // BLOCKS[kind].values, BLOCKS[kind].bytes), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = random.integers(110, 135, len(blocks))
    else:
        start, halves = (208 if kind == "Q6_K" else 0), 1 + FORMATS[kind].has_minimums
        # A power of two leaves its products exact in float16, so that any difference is a mistake.
        scales = random.choice([-1, 1], (len(blocks), halves)) * 2.0 ** random.integers(-20, 0, (len(blocks), halves))
        blocks[:, start : start + 2 * halves] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(count, -1)


@pytest.mark.parametrize("kind", BLOCKS)
def test_each_type_widens_to_what_the_gguf_package_gives(write_raw, kind):
    rows = random_rows(kind, 7, 512)
    expected = torch.tensor(gguf.quants.dequantize(rows, Type[kind]))
    stored = open_gguf(write_raw({"output.weight": rows}, kind=Type[kind]))["lm_head.weight"]
    assert torch.equal(stored.whole(), expected)
    one = stored.read(3, 4)
    assert torch.equal(widen(one), expected[3:4])
    if isinstance(form := stored.format, Quantization):
        assert (one.format, one.codes.dtype, one.scales.dtype) == (form, torch.uint8, torch.float16)
        assert (one.minimums is not None, int(one.codes.max()) < 1 << form.bits) == (form.has_minimums, True)
    else:
        assert one.dtype == form


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_the_folder_that_it_was_made_from(tmp_path, family):
    folder = write_random_model(tmp_path, family, **FAMILIES[family])
    original = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        # Norms start out equal, so that two which were swapped would go unnoticed.
        for parameter in original.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
        original.save_pretrained(folder)
        path = write_gguf(folder, tmp_path / "model.gguf")
        assert gguf_refusal(path) is None
        converted = model_from_gguf(path)
        assert converted.config.model_type == family.replace("mistral", "llama")
        # The longer prompt passes every window, and Phi-3's original context.
        for prompt in (torch.randint(256, (1, length)) for length in (5, 48)):
            torch.testing.assert_close(converted(prompt).logits, original(prompt).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("kind", "error"), [("BF16", 0.003), ("Q8_0", 0.01), ("Q5_K", 0.05), ("Q4_K_M", 0.1)])
def test_a_narrow_file_is_close_to_float32_however_its_rows_are_read(llama, tmp_path, kind, error):
    exact = values_of(write_gguf(llama, tmp_path / "exact.gguf"))
    checkpoint = open_gguf(write_gguf(llama, tmp_path / "narrow.gguf", kind))
    for name, stored in checkpoint.items():
        assert (stored.whole() - exact[name]).norm() <= error * exact[name].norm()
    keys = checkpoint["model.layers.0.self_attn.k_proj.weight"]
    assert keys.format == FORMATS[kind.removesuffix("_M")]
    for start, end in ((0, 1), (5, 70), (64, 128), (127, 128)):
        assert torch.equal(widen(keys.read(start, end)), keys.whole()[start:end])


def test_fused_queries_keys_and_values_are_cut_apart(write_raw):
    qkv = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    tensors = {"attn_qkv.weight": qkv, "attn_qkv.bias": qkv[:, 0].copy()}
    values = values_of(write_raw({f"blk.0.{name}": tensor for name, tensor in tensors.items()}, "qwen2"))
    for suffix in ("weight", "bias"):
        parts = [values[f"model.layers.0.self_attn.{letter}_proj.{suffix}"] for letter in "qkv"]
        assert [len(part) for part in parts] == [32, 16, 16]
        assert np.array_equal(torch.cat(parts), tensors[f"attn_qkv.{suffix}"])


def test_a_model_in_several_parts_is_read_as_one(llama, tmp_path):
    whole = values_of(write_gguf(llama, tmp_path / "whole.gguf"))
    first = write_gguf(llama, tmp_path / "m.gguf", tensors_in_a_part=10)
    torch.testing.assert_close(values_of(first), whole, atol=0, rtol=0)
    # The output layer is in the last part.
    assert not AutoConfig.from_pretrained(folder_for_gguf(str(first))).tie_word_embeddings
    with pytest.raises(SetupError, match=r"Pass the first, whose name must end in -00001-of-00003\.gguf"):
        open_gguf(second := tmp_path / "m-00002-of-00003.gguf")
    second.unlink()
    with pytest.raises(SetupError, match=r"m-00002-of-00003\.gguf is missing\. Download all 3 parts"):
        open_gguf(first)


def test_two_files_in_one_folder_have_different_fingerprints(llama, tmp_path):
    paths = [write_gguf(llama, tmp_path / f"{kind}.gguf", kind) for kind in ("Q8_0", "Q4_0")]
    assert len({ModelSource.find(str(path)).fingerprint() for path in paths}) == 2


@pytest.mark.parametrize("function", [open_gguf, gguf_refusal])
def test_a_file_that_is_cut_off_anywhere_is_explained(write_raw, function):
    path = write_raw(NORM)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(SetupError, match=r"raw\.gguf is not a whole GGUF file: it ends .* Download it again"):
            function(path)


def test_a_file_that_shrinks_while_it_is_read_is_explained(write_raw):
    checkpoint = open_gguf(path := write_raw(NORM))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SetupError, match="ends within a tensor"):
        checkpoint["model.norm.weight"].whole()


def test_any_damaged_byte_of_a_header_gives_an_answer_or_a_setup_error(write_raw):
    path = write_raw(NORM)
    content, outcomes = path.read_bytes(), set()
    for place in range(len(content)):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x81]) + content[place + 1 :])
        try:
            outcomes.add("refused" if gguf_refusal(path) else "accepted")
        except SetupError:
            outcomes.add("damaged")
    assert outcomes == {"accepted", "refused", "damaged"}


@pytest.mark.parametrize(
    ("tensors", "options", "reason"),
    [
        (NORM, {"architecture": "mamba"}, "its architecture is 'mamba', not one of llama"),
        ({"output.weight": np.zeros((2, 84), np.uint8)}, {"kind": Type.Q2_K}, "tensors of type Q2_K, and only F32"),
        ({"blk.0.ffn_up_shexp.weight": np.ones(2, np.float32)}, {}, "the tensor blk.0.ffn_up_shexp.weight"),
        (NORM, {"block_count": None}, "its llama.block_count is missing"),
        (NORM, {"attention.head_count": [4, 2]}, "its llama.attention.head_count is not one number"),
        (NORM, {"rope.dimension_count": 4}, "only part of each head"),
        (NORM, {"pooling_type": 3}, "an embedding model"),
        ({}, {}, "it holds no tensors"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(write_raw, tensors, options, reason):
    path = write_raw(tensors, **options)
    assert reason in gguf_refusal(path)
    with pytest.raises(CannotRun, match=f"{reason}.*Use out=llamacpp"):
        open_gguf(path)


@pytest.mark.parametrize(
    ("architecture", "layers", "expected"),
    [
        ("gemma2", 2, {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 16}),
        ("gemma2", 46, {"query_pre_attn_scalar": 8, "sliding_window": 12, "attn_logit_softcapping": 50.0}),
        ("gemma3", 6, {"layer_types": ["sliding_attention"] * 5 + ["full_attention"], "rms_norm_eps": 1e-5}),
        ("gemma3", 62, {"query_pre_attn_scalar": 8, "final_logit_softcapping": None}),
        ("olmo2", 4, {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "model_type": "olmo3"}),
        ("smollm3", 5, {"no_rope_layers": [1, 1, 1, 0, 1]}),
    ],
)
def test_what_a_file_leaves_out_has_the_default_of_llama_cpp(write_raw, architecture, layers, expected):
    metadata = {"block_count": layers, "attention.key_length": 16, "attention.sliding_window": 12}
    config = AutoConfig.from_pretrained(folder_for_gguf(str(write_raw(NORM, architecture, **metadata))))
    assert {name: getattr(config, name) for name in expected} == expected
