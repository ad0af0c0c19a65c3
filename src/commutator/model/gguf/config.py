"""Turns a GGUF's metadata into the config that transformers would have for the same model."""

import struct
from collections.abc import Callable
from typing import Any

from commutator.model.gguf.file import Header

Config = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULT_THETA = 10000.0
LONGROPE_TENSORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}


class NoConfig(Exception):
    """The message completes "because"."""


class _Keys:
    """Reads the metadata whose names start with the architecture's."""

    def __init__(self, header: Header) -> None:
        self.header = header

    def get(self, key: str, default: Any = None) -> Any:
        value = self.header.metadata.get(f"{self.header.architecture}.{key}", default)
        return _shortest(value) if isinstance(value, float) else value

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not value > 0:
            fault = "missing" if value is None else "not one number above 0"
            raise NoConfig(f"its {self.header.architecture}.{key} is {fault}")
        return value

    def has_tensor(self, *names: str) -> bool:
        return any(name in self.header.tensors for name in names)


def model_config(header: Header) -> Config:
    """The config leaves out the vocabulary. Where a file is silent, the default is llama.cpp's."""
    if header.architecture not in _ARCHITECTURES:
        raise NoConfig(f"its architecture is {header.architecture!r}, not one of {', '.join(_ARCHITECTURES)}")
    keys = _Keys(header)
    if keys.get("attention.causal") is False or keys.get("pooling_type"):
        raise NoConfig("it is an embedding model in a GGUF file")
    return {"tie_word_embeddings": not keys.has_tensor("output.weight"), **_ARCHITECTURES[header.architecture](keys)}


def _shortest(value: float) -> float:
    """The file has float32, in which 1e-05 became 9.99999974e-06."""
    try:
        stored = struct.pack("f", value)
        rounded = (float(f"{value:.{digits}g}") for digits in range(1, 10))
        return next((short for short in rounded if struct.pack("f", short) == stored), value)
    except OverflowError:
        return value


def _decoder(keys: _Keys, model_type: str) -> Config:
    width, heads = keys.number("embedding_length"), keys.number("attention.head_count")
    head_dim = keys.number("attention.key_length", width // heads)
    if keys.get("attention.value_length", head_dim) != head_dim:
        raise NoConfig("its keys and values differ in length")
    if model_type != "phi3" and keys.get("rope.dimension_count", head_dim) != head_dim:
        raise NoConfig("its rotary embedding covers only part of each head")
    return {
        "model_type": model_type,
        "max_position_embeddings": keys.number("context_length"),
        "hidden_size": width,
        "intermediate_size": keys.number("feed_forward_length"),
        "num_hidden_layers": keys.number("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.number("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
        "attention_bias": keys.has_tensor("blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
        "mlp_bias": keys.has_tensor("blk.0.ffn_down.bias"),
    }


def _rope(keys: _Keys) -> Config:
    """Llama 3's scaling is not here. The converter turns it into the tensor `rope_freqs`."""
    rope = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", _DEFAULT_THETA)}
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.get("rope.scaling.factor") or keys.get("rope.scale_linear")
    original = keys.get("rope.scaling.original_context_length") or keys.number("context_length")
    if keys.has_tensor(*LONGROPE_TENSORS.values()):
        rope |= {name: _vector(keys, tensor) for name, tensor in LONGROPE_TENSORS.items()}
        rope |= {
            "rope_type": "longrope",
            "factor": keys.number("context_length") / original,
            "original_max_position_embeddings": original,
            "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
        }
    elif kind == "yarn" and factor:
        rope |= {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": keys.get("rope.scaling.yarn_attn_factor"),
            "beta_fast": keys.get("rope.scaling.yarn_beta_fast"),
            "beta_slow": keys.get("rope.scaling.yarn_beta_slow"),
            # Earlier converters left this out, and gpt-oss is the one model that switches it off.
            "truncate": keys.get("rope.scaling.yarn_truncate", keys.header.architecture != "gpt-oss"),
        }
    elif kind == "linear" and factor:
        rope |= {"rope_type": "linear", "factor": factor}
    elif kind not in ("none", "linear", "yarn"):
        raise NoConfig(f"it uses {kind!r} rotary scaling, and lacks the factors")
    return {name: value for name, value in rope.items() if value is not None}


def _vector(keys: _Keys, name: str) -> list[float]:
    tensor = keys.header.tensors.get(name)
    if tensor is None or tensor.type != "F32" or len(tensor.shape) != 1:
        raise NoConfig(f"it has no float32 vector {name}")
    return [_shortest(value) for (value,) in struct.iter_unpack("<f", tensor.read())]


def _windows(keys: _Keys, period: int, default_window: int | None = None) -> Config:
    """Unless the file lists the layers with a window, the last of every `period` has none."""
    window = keys.get("attention.sliding_window", default_window)
    pattern = keys.get("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [not pattern or (layer + 1) % pattern for layer in range(keys.number("block_count"))]
    layer_types = [_SLIDING if window and slides else _FULL for slides in pattern]
    return {"layer_types": layer_types} | ({"sliding_window": window} if window else {})


def _rope_by_layer_type(keys: _Keys, sliding_theta: float) -> Config:
    """Layers with a window never see far, so their positions are not scaled."""
    sliding = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", sliding_theta)}
    return {"rope_parameters": {_FULL: _rope(keys), _SLIDING: sliding}}


def _experts(keys: _Keys, count_name: str = "num_local_experts") -> Config:
    return {count_name: keys.number("expert_count"), "num_experts_per_tok": keys.number("expert_used_count")}


def _llama(keys: _Keys) -> Config:
    """Mistral and Mixtral are converted to this architecture too, and lose their window."""
    return _decoder(keys, "mixtral") | _experts(keys) if keys.get("expert_count") else _decoder(keys, "llama")


def _granite(keys: _Keys) -> Config:
    if keys.get("expert_count") or keys.get("rope.scaling.finetuned") is False:
        raise NoConfig("it is a Granite with experts or without a rotary embedding")
    config = _decoder(keys, "granite")
    return config | {
        "attention_multiplier": keys.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": keys.get("embedding_scale") or 1.0,
        "residual_multiplier": keys.get("residual_scale") or 1.0,
        "logits_scaling": keys.get("logit_scale") or 1.0,
    }


def _gpt2(keys: _Keys) -> Config:
    return {
        "model_type": "gpt2",
        "n_positions": keys.number("context_length"),
        "n_embd": keys.number("embedding_length"),
        "n_inner": keys.number("feed_forward_length"),
        "n_layer": keys.number("block_count"),
        "n_head": keys.number("attention.head_count"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


def _gemma(keys: _Keys, model_type: str, layers_of_27b: int) -> Config:
    """No file has the scale of the queries. Only in the 27B models is it not that of the head's size."""
    config = _decoder(keys, model_type)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: _Keys) -> Config:
    caps = {
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", 30.0) or None,
    }
    return _gemma(keys, "gemma2", layers_of_27b=46) | _windows(keys, 2, default_window=4096) | caps


def _gemma3(keys: _Keys) -> Config:
    cap = {"final_logit_softcapping": keys.get("final_logit_softcapping") or None}
    config = _gemma(keys, "gemma3_text", layers_of_27b=62)
    return config | _windows(keys, 6) | _rope_by_layer_type(keys, _DEFAULT_THETA) | cap


def _phi3(keys: _Keys) -> Config:
    config = _decoder(keys, "phi3")
    rotated = keys.number("rope.dimension_count", config["head_dim"])
    config["rope_parameters"]["partial_rotary_factor"] = rotated / config["head_dim"]
    original = keys.get("rope.scaling.original_context_length") or config["max_position_embeddings"]
    window = keys.get("attention.sliding_window") or None
    return config | {"original_max_position_embeddings": original, "sliding_window": window}


def _smollm3(keys: _Keys) -> Config:
    """In transformers' `no_rope_layers`, a 1 marks a layer that does have a rotary embedding."""
    pattern = keys.get("attention.rope_pattern")
    listed = [int(rotates) for rotates in pattern] if isinstance(pattern, list) else None
    return _decoder(keys, "smollm3") | {"no_rope_layers": listed, "no_rope_layer_interval": 4}


def _olmo2(keys: _Keys) -> Config:
    """OLMo 3 is converted to this architecture too, and has a window."""
    if not keys.get("attention.sliding_window"):
        return _decoder(keys, "olmo2")
    return _decoder(keys, "olmo3") | _windows(keys, 4) | _rope_by_layer_type(keys, _rope(keys)["rope_theta"])


def _qwen3_moe(keys: _Keys) -> Config:
    config = _decoder(keys, "qwen3_moe") | _experts(keys, "num_experts")
    size = keys.number("expert_feed_forward_length", config["intermediate_size"] // config["num_experts_per_tok"])
    dense = [layer for layer in range(config["num_hidden_layers"]) if keys.has_tensor(f"blk.{layer}.ffn_down.weight")]
    return config | {"moe_intermediate_size": size, "norm_topk_prob": True, "mlp_only_layers": dense}


def _gpt_oss(keys: _Keys) -> Config:
    config = _decoder(keys, "gpt_oss") | _experts(keys) | _windows(keys, 2)
    return config | {"intermediate_size": keys.number("expert_feed_forward_length", config["intermediate_size"])}


_ARCHITECTURES: dict[str, Callable[[_Keys], Config]] = {
    "llama": _llama,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "granite": _granite,
    "gpt2": _gpt2,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "smollm3": _smollm3,
    "olmo2": _olmo2,
    "gpt-oss": _gpt_oss,
}
