"""Linear layers whose weights are laid out once for oneDNN. On a CPU, nearly all of a step's time is theirs."""

import platform

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# The layout is chosen for a batch of this size, and works for any.
_TYPICAL_ROWS = 16


class _PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _TYPICAL_ROWS)
        self._bias = None if bias is None else bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return outputs


def pack_linear_layers(model: nn.Module) -> None:
    """For float32 on x86. The operators are private to torch, so a build without them keeps the plain layers."""
    operators = ("_reorder_linear_weight", "_linear_pointwise")
    if platform.machine() != "x86_64" or not all(hasattr(torch.ops.mkldnn, name) for name in operators):
        return
    for name, layer in model.named_children():
        if isinstance(layer, nn.Linear):
            setattr(model, name, _PackedLinear(layer.weight, layer.bias))
        elif isinstance(layer, Conv1D):
            setattr(model, name, _PackedLinear(layer.weight.T, layer.bias))
        else:
            pack_linear_layers(layer)
