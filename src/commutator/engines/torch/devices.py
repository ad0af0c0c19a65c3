"""Where a model runs, and in what precision."""

from typing import Any

import torch

from commutator.protocol.errors import SetupError


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise SetupError("--device cuda was given, but torch sees no GPU. Check the driver and torch's build.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def choose_dtype(name: str, config: Any, device: torch.device) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    if getattr(config, "dtype", None) == torch.float16 or not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Without waiting for the step that is running."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
