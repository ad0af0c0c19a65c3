"""LLVM compiles these kernels for the CPU at hand."""
