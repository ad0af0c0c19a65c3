"""The operations that a model is made of, in three implementations: reference PyTorch, compiled CPU and Triton."""
