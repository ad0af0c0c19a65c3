"""The built-in engine runs a model on our own scheduler, paged cache and kernels."""
