"""Small transformers models as GGUF files, laid out as llama.cpp's converter lays them out."""

import json
import re
from pathlib import Path

import gguf
import torch
from tokenizers import Tokenizer
from transformers import ROPE_INIT_FUNCTIONS, AutoConfig, AutoModelForCausalLM

from commutator.engines.torch.gguf.weights import open_gguf
from commutator.model.gguf.folder import folder_for_gguf
from commutator.model.gguf.tokenizer import CONTROL, NORMAL
from tests.support.gguf_quants import Type, quantize

_YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2] * 2, "long_factor": [1.5, 2.0, 4.0] * 2}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Arguments for `write_random_model`. They use what is special in each family, as far as a GGUF can hold it.
FAMILIES = {
    "llama": {"attention_bias": True, "rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen3": {"head_dim": 32},
    "granite": {
        "attention_multiplier": 0.1,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "gpt2": {},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 7.0},
    "gemma3_text": _GEMMA
    | {
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
        },
    },
    "phi3": {
        "original_max_position_embeddings": 32,
        "sliding_window": 24,
        "rope_parameters": _LONGROPE | {"rope_theta": 1e4, "partial_rotary_factor": 0.75},
    },
    "smollm3": {"num_hidden_layers": 4},
    "olmo2": {},
    "olmo3": {
        "num_hidden_layers": 4,
        "sliding_window": 8,
        "rope_parameters": {
            "full_attention": _YARN | {"attention_factor": 1.2},
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e4},
        },
    },
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"head_dim": 32, "sliding_window": 8, "rope_parameters": _YARN | {"truncate": False}},
}
_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "gemma3_text": "gemma3",
    "olmo3": "olmo2",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
}
_GPT2_MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
# What llama-quantize takes for a row that is no multiple of 256.
_IN_PLACE_OF = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def write_gguf(hf_folder, path, kind="F32", *, tensors_in_a_part=0):
    """`kind` is a tensor type or Q4_K_M. K-quants need rows of 256. It returns the file, or its first part."""
    model = AutoModelForCausalLM.from_pretrained(hf_folder, dtype=torch.float32)
    config, path = model.config, Path(path)
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_in_a_part)
    for key, value in _metadata(config).items():
        if value is not None:
            add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
            add.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    _add_vocabulary(writer, Path(hf_folder), config)
    for name, tensor in _tensors(model, architecture):
        chosen = _type_of(name, tensor, kind)
        writer.add_tensor(name, quantize(tensor.contiguous().numpy(), chosen), raw_dtype=Type[chosen])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def checkpoint_of(model):
    """Views of a model's parameters, named and shaped as `open_gguf` gives them."""
    views, interleaved = {}, model.config.model_type == "gpt_oss"
    for name, parameter in model.named_parameters():
        tensor = parameter.detach()
        layer, _, projection = name.partition(".experts.")
        if not projection:
            views[name.replace(".router.", ".gate.")] = tensor.T if name.endswith(_GPT2_MATRICES) else tensor
            continue
        suffix = "bias" if projection.endswith("_bias") else "weight"
        for number, expert in enumerate(tensor):
            expert = expert.T if interleaved and suffix == "weight" else expert
            halves = (expert[::2], expert[1::2]) if interleaved else expert.chunk(2)
            parts = {"down": expert} if projection.startswith("down") else {"gate": halves[0], "up": halves[1]}
            views |= {f"{layer}.experts.{number}.{part}_proj.{suffix}": view for part, view in parts.items()}
    return views


def model_from_gguf(path):
    """A float32 transformers model with the file's config and its widened weights."""
    config = AutoConfig.from_pretrained(folder_for_gguf(str(path)))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    checkpoint, views = open_gguf(Path(path)), checkpoint_of(model)
    if divisors := checkpoint.pop("rope_freqs", None):
        model.model.rotary_emb.inv_freq /= divisors.whole()
    assert {name: stored.shape for name, stored in checkpoint.items()} == {n: v.shape for n, v in views.items()}
    for name, view in views.items():
        view.copy_(checkpoint[name].whole())
    return model


def _type_of(name, tensor, kind):
    if tensor.ndim == 1 or name.endswith(("bias", "ffn_gate_inp.weight", "position_embd.weight")):
        return "F32"
    if kind == "Q4_K_M":
        kind = "Q6_K" if name == "output.weight" or any(part in name for part in ("attn_v", "ffn_down")) else "Q4_K"
    if tensor.shape[-1] % 256:
        kind = _IN_PLACE_OF.get(kind, kind)
    return "F16" if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] else kind


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _metadata(config):
    def get(name):
        return getattr(config, name, None)

    has_windows = config.model_type in ("gemma2", "gemma3_text", "phi3", "olmo3", "gpt_oss")
    assert has_windows or not get("sliding_window"), "A GGUF of this family has no window."
    assert get("query_pre_attn_scalar") in (None, _head_dim(config)), "A GGUF scales queries by the head's size."
    assert get("norm_topk_prob") is not False, "In a GGUF the chosen experts' weights add up to 1."
    expert_size = get("moe_intermediate_size") or get("intermediate_size")
    metadata = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": get("intermediate_size") or get("n_inner") or 4 * config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": get("num_key_value_heads"),
        "attention.key_length": get("head_dim"),
        "attention.value_length": get("head_dim"),
        "attention.layer_norm_epsilon": get("layer_norm_epsilon"),
        "attention.layer_norm_rms_epsilon": get("rms_norm_eps"),
        "attention.sliding_window": get("sliding_window") or None,
        "expert_count": get("num_local_experts"),
        "expert_used_count": get("num_experts_per_tok"),
        "expert_feed_forward_length": expert_size if get("num_local_experts") else None,
    }
    for key, name in {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
    }.items():
        if hasattr(config, name):
            metadata[key] = float(get(name) or 0)
    if has_windows and get("layer_types"):
        metadata["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if get("no_rope_layers"):
        metadata["attention.rope_pattern"] = list(map(bool, config.no_rope_layers))
    return metadata | (_rope_metadata(config) if get("rope_parameters") else {})


def _rope_metadata(config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    kind = rope["rope_type"]
    numbers = {
        "freq_base": rope["rope_theta"],
        "freq_base_swa": config.rope_parameters.get("sliding_attention", {}).get("rope_theta"),
        "scaling.factor": rope["factor"] if kind in ("linear", "yarn") else None,
        "scaling.yarn_attn_factor": rope.get("attention_factor") if kind == "yarn" else None,
        "scaling.yarn_beta_fast": rope.get("beta_fast"),
        "scaling.yarn_beta_slow": rope.get("beta_slow"),
    }
    metadata = {key: float(value) for key, value in numbers.items() if value is not None} | {
        "dimension_count": int(_head_dim(config) * rope.get("partial_rotary_factor", 1)),
        "scaling.type": kind if kind in ("linear", "yarn") else None,
        "scaling.original_context_length": None if kind == "llama3" else rope.get("original_max_position_embeddings"),
        "scaling.yarn_truncate": rope.get("truncate"),
    }
    if kind == "longrope":
        metadata["scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS[kind](config)[1])
    return {f"rope.{key}": value for key, value in metadata.items()}


def _add_vocabulary(writer, folder, config):
    """It must be a byte-level BPE."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = [tokenizer.id_to_token(number) or f"[PAD{number}]" for number in range(config.vocab_size)]
    added = tokenizer.get_added_tokens_decoder()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([CONTROL if number in added else NORMAL for number in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    if template := json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template"):
        writer.add_chat_template(template)


def _tensors(model, architecture):
    config = model.config
    by_name = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(by_name[architecture], config.num_hidden_layers)
    experts = {}
    for name, tensor in checkpoint_of(model).items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.\d+\.(\w+)_proj\.(\w+)", name):
            experts.setdefault("blk.{}.ffn_{}_exps.{}".format(*match.groups()), []).append(tensor)
            continue
        if architecture in ("llama", "granite", "smollm3") and re.search(r"\.[qk]_proj\.", name):
            halves = tensor.unflatten(0, (-1, 2, _head_dim(config) // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        yield names.get_name(name + ".weight" * name.endswith("sinks"), (".weight", ".bias")), tensor
    yield from ((name, torch.stack(tensors)) for name, tensors in experts.items())

    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, _head_dim(config), 2) / _head_dim(config))
        yield "rope_freqs.weight", plain / model.model.rotary_emb.inv_freq
    if rope.get("rope_type") == "longrope":
        yield from ((f"rope_factors_{end}.weight", torch.tensor(rope[f"{end}_factor"])) for end in ("long", "short"))
