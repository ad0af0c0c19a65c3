"""Implements a model's operations three times: in plain PyTorch, in compiled CPU code and in Triton."""
