"""Chooses where a model runs, and in what precision."""

from typing import Any

import torch

from commutator.protocol.errors import SetupError


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise SetupError("--device cuda was given, but torch sees no GPU. Check the driver and torch's build.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(name: str, config: Any, device: torch.device) -> torch.dtype:
    # Gemma 3's hidden states outgrow float16. The compiled CPU kernels keep them in float32, whatever the weights are.
    overflows = getattr(config, "model_type", None) == "gemma3_text" and device.type == "cuda"
    if name == "float16" and overflows:
        raise SetupError("Gemma 3 overflows in float16 on a GPU. Use --dtype bfloat16 or float32.")
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if overflows:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if has_bfloat16 and getattr(config, "dtype", None) != torch.float16 else torch.float16


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies values to the device without waiting for the step that is running."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
