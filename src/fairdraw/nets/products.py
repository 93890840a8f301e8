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
    """By default without a bias."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        is_plain = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (inputs.is_cpu and is_plain and inputs.numel()):
            return super().forward(inputs)
        product = _Product.apply(inputs, self.weight)
        return product if self.bias is None else product.add_(self.bias)


def with_fast_products(module: Any) -> Any:
    """Another library's network, changed in place. It pays for many rows at a time."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
    return module
