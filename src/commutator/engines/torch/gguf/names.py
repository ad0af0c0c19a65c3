"""Maps a GGUF's tensor names to transformers', and refuses files that cannot run. It needs no torch."""

import re
from collections.abc import Iterator
from pathlib import Path

from commutator.model.gguf.config import LONGROPE_TENSORS, Config, NoConfig, model_config
from commutator.model.gguf.file import BLOCKS, Header, TensorInfo, read_header

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{expert}.gate_proj",
    "ffn_up_exps": "mlp.experts.{expert}.up_proj",
    "ffn_down_exps": "mlp.experts.{expert}.down_proj",
}
_LAYER_EXCEPTIONS = {
    "gemma2": {"ffn_norm": "pre_feedforward_layernorm"},
    "gemma3": {"ffn_norm": "pre_feedforward_layernorm"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
_GPT2_OUTER = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
}
_GPT2_LAYER = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


def gguf_refusal(path: Path) -> str | None:
    """Returns a clause that says why the built-in engine cannot run this file. A damaged file raises SetupError."""
    header = read_header(path)
    header.check_whole()
    return header_refusal(header)


def header_refusal(header: Header) -> str | None:
    try:
        config = model_config(header)
        if unknown := sorted({tensor.type for tensor in header.tensors.values()} - BLOCKS.keys()):
            return f"it has tensors of type {', '.join(unknown)}, and only {', '.join(BLOCKS)} are read"
        return None if dict(renamed(header, config)) else "it holds no tensors"
    except NoConfig as error:
        return str(error)


def renamed(header: Header, config: Config) -> Iterator[tuple[str, TensorInfo]]:
    """A tensor that holds several of the checkpoint's, such as all experts of a layer, is cut apart."""
    if header.architecture == "gpt2":
        outer, inner, layers = _GPT2_OUTER, _GPT2_LAYER, "transformer.h"
    else:
        outer, inner, layers = _OUTER, _LAYER | _LAYER_EXCEPTIONS.get(header.architecture, {}), "model.layers"
    for name, tensor in header.tensors.items():
        match = _NAME.fullmatch(name)
        layer, stem, suffix = match.groups() if match else (None, name, "")
        if name == "rope_freqs.weight":
            yield stem, tensor
        elif layer is None and stem in outer:
            yield f"{outer[stem]}.{suffix}", tensor
        elif layer is not None and (parts := _layer_parts(stem, tensor, inner, config)):
            for module, part in parts:
                # The sinks are a parameter of the attention itself.
                yield f"{layers}.{layer}.{module}" + ("" if stem == "attn_sinks" else f".{suffix}"), part
        elif name not in LONGROPE_TENSORS.values():
            # To leave it out would give wrong answers in silence.
            raise NoConfig(f"it has the tensor {name}, which is not known here")


def _layer_parts(stem: str, tensor: TensorInfo, names: dict[str, str], config: Config) -> list[tuple[str, TensorInfo]]:
    """An unknown tensor has no parts. Outside Phi-3 and GPT-2, `attn_qkv` comes from the converter's --fuse-qkv."""
    count = tensor.shape[0]
    if stem in names:
        if stem.endswith("_exps"):
            return [(names[stem].format(expert=expert), tensor.at(expert)) for expert in range(count)]
        return [(names[stem], tensor)]
    if stem == "attn_qkv":
        keys = config["num_key_value_heads"] * config["head_dim"]
        cuts = (0, count - 2 * keys, count - keys, count)
        return [(names[f"attn_{letter}"], tensor.between(*cuts[at : at + 2])) for at, letter in enumerate("qkv")]
    return []
