"""Without a GPU, SGLang imports this kernel from vLLM and then runs its own PyTorch code instead."""

rotary_embedding = None
