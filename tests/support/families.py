"""Settings for a small random model of each family, which switch on what is particular to it."""

WINDOW = {"sliding_window": 20}
ALTERNATING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}


def rope(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1e4, **settings}}


def longrope(short_tokens):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}
    return {**rope("longrope", partial_rotary_factor=0.75, **factors), "original_max_position_embeddings": short_tokens}


def by_kind(sliding, full):
    return {"rope_parameters": {"sliding_attention": sliding, "full_attention": full}}


LOCAL = {"rope_type": "default", "rope_theta": 1e3}
FAMILIES = {
    "llama": ("llama", {}),
    "llama-3": ("llama", {**rope("llama3", **LLAMA3), "attention_bias": True, "mlp_bias": True}),
    "llama-dynamic": ("llama", {**rope("dynamic", factor=2.0), "hidden_act": "gelu"}),
    "llama-linear": ("llama", {**rope("linear", factor=2.0), "num_key_value_heads": 1, "tie_word_embeddings": True}),
    "mistral": ("mistral", WINDOW),
    "qwen2": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": YARN}),
    "granite": (
        "granite",
        {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"word_embed_proj_dim": 32, "do_layer_norm_before": False}),
    "gemma2": (
        "gemma2",
        {
            **WINDOW,
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "attn_logit_softcapping": 3.0,
            "final_logit_softcapping": 9.0,
            # With tied weights, a random Gemma only repeats its last token.
            "tie_word_embeddings": False,
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            **ALTERNATING,
            **by_kind(LOCAL, {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0}),
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "tie_word_embeddings": False,
        },
    ),
    "phi3": ("phi3", WINDOW),
    "phi4": ("phi3", longrope(60)),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {**ALTERNATING, **by_kind(LOCAL, YARN)}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "mlp_only_layers": [0]},
    ),
    "mixtral": ("mixtral", {**EXPERTS, **WINDOW}),
    "gpt_oss": ("gpt_oss", {**EXPERTS, **ALTERNATING, "head_dim": 16, "swiglu_limit": 2.0}),
}
