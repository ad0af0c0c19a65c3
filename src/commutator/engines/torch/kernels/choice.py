"""Picks the fastest kernels that work on this machine."""

import logging
import os
from importlib.util import find_spec

import torch

from commutator.engines.torch.kernels.interface import Kernels, StepLimits
from commutator.engines.torch.kernels.reference import ReferenceKernels
from commutator.engines.torch.layers import Architecture
from commutator.engines.torch.self_check import disagreement
from commutator.protocol.errors import SetupError

log = logging.getLogger(__name__)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_kernels(
    name: str, device: torch.device, dtype: torch.dtype, *, cpu_cache_dtype: torch.dtype, graphs: bool
) -> Kernels:
    """`name` is what `--kernels` asked for. The compiled CPU kernels always compute in float32, whatever `dtype` is."""
    kernels = None
    if name == "triton" or (name == "auto" and is_gpu(device)):
        kernels = _triton_kernels(name, device, dtype, graphs=graphs)
    elif name != "torch":
        kernels = _cpu_kernels(name, cpu_cache_dtype)
    return kernels or _reference_kernels(device, dtype)


def verified_or_reference(name: str, kernels: Kernels, architecture: Architecture, limits: StepLimits) -> Kernels:
    """Cards, drivers and versions of Triton differ too much to take its kernels on trust."""
    if kernels.name == "triton" and is_gpu(kernels.device) and (problem := disagreement(architecture, kernels, limits)):
        _fall_back(name, f"The Triton kernels failed their check on this GPU: {problem}.")
        return _reference_kernels(kernels.device, kernels.dtype)
    return kernels


def _cpu_kernels(name: str, cache_dtype: torch.dtype) -> Kernels | None:
    if not find_spec("llvmlite"):
        problem = "they need llvmlite, which `pip install llvmlite` installs"
    else:
        from commutator.engines.torch.kernels.cpu.compiler import host
        from commutator.engines.torch.kernels.cpu.kernels import CpuKernels

        if target := host():
            return CpuKernels(target, cache_dtype)
        problem = "they need an x86 CPU with AVX2, or a 64-bit ARM one"
    _fall_back(name, f"The compiled CPU kernels cannot run here: {problem}.")
    return None


def _triton_kernels(name: str, device: torch.device, dtype: torch.dtype, *, graphs: bool) -> Kernels | None:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("--kernels triton needs a GPU, and torch sees none. Leave it out.")
    if not find_spec("triton"):
        _fall_back(name, "Triton is not installed. It comes with PyTorch's build for CUDA.")
        return None
    from commutator.engines.torch.kernels.triton.kernels import CudaGraphs, TritonKernels

    return TritonKernels(device, dtype, CudaGraphs if graphs and device.type == "cuda" else None)


def _fall_back(name: str, problem: str) -> None:
    if name != "auto":
        raise SetupError(f"{problem} Leave out `--kernels {name}` to use PyTorch's instead.")
    log.warning("%s Using PyTorch's kernels, which are several times slower.", problem)


def _reference_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    # cuDNN's attention would make a new plan for each length, and so at every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return ReferenceKernels(device, dtype)
