"""Matrix products by the fastest route that PyTorch has."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional


def multiply_floats(inputs: Tensor, matrix: Tensor) -> Tensor:
    """`inputs @ matrix.T` in float32 on a CPU, without gradients."""
    # PyTorch's default is MKL, which has half of oneDNN's speed on AMD processors.
    if torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(inputs, matrix, None, "none", [], "")
    return functional.linear(inputs, matrix)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, matrix)
        return multiply_floats(inputs, matrix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        inputs, matrix = ctx.saved_tensors
        of_matrix = multiply_floats(gradient.flatten(0, -2).T, inputs.flatten(0, -2).T)
        return multiply_floats(gradient, matrix.T), of_matrix


class Linear(nn.Linear):
    """Without a bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.is_cpu and not torch.is_autocast_enabled("cpu"):
            return _Product.apply(inputs, self.weight)
        return super().forward(inputs)
