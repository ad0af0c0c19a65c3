"""`-- --kernels triton`: the path for a GPU. The plain PyTorch one beside it is its reference."""
