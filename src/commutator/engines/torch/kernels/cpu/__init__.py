"""Kernels that LLVM compiles for the CPU at hand."""
