"""Picks the fastest kernels that work on this machine."""

import logging
import os
from importlib.util import find_spec

import torch

from commutator.engines.torch.kernels.interface import Kernels
from commutator.engines.torch.kernels.reference import ReferenceKernels
from commutator.protocol.errors import SetupError

log = logging.getLogger(__name__)


def cpu_kernels(name: str, cache_dtype: torch.dtype) -> Kernels | None:
    """`name` is what `--kernels` asked for. None means the reference."""
    if not find_spec("llvmlite"):
        problem = "they need llvmlite, which `pip install llvmlite` installs"
    else:
        from commutator.engines.torch.kernels.cpu.compiler import host
        from commutator.engines.torch.kernels.cpu.kernels import CpuKernels

        if target := host():
            return CpuKernels(target, cache_dtype)
        problem = "they need an x86 CPU with AVX2, or a 64-bit ARM one"
    return fall_back(name, f"The compiled CPU kernels cannot run here: {problem}.")


def triton_kernels(name: str, device: torch.device, dtype: torch.dtype, *, graphs: bool) -> Kernels | None:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("--kernels triton needs a GPU, and torch sees none. Leave it out.")
    if not find_spec("triton"):
        return fall_back(name, "Triton is not installed. It comes with PyTorch's build for CUDA.")
    from commutator.engines.torch.kernels.triton.kernels import CudaGraphs, TritonKernels

    return TritonKernels(device, dtype, CudaGraphs if graphs and device.type == "cuda" else None)


def fall_back(name: str, problem: str) -> None:
    if name != "auto":
        raise SetupError(f"{problem} Leave out `--kernels {name}` to use PyTorch's instead.")
    log.warning("%s Using PyTorch's kernels, which are several times slower.", problem)


def reference_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    # cuDNN's attention would make a new plan for each length, and so at every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return ReferenceKernels(device, dtype)
