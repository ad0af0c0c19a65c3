"""These kernels are for NVIDIA GPUs, and are written in Triton."""
