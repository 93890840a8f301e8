"""Matrix products by the fastest route that PyTorch has."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional


def multiply_floats(inputs: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ matrix.T + bias` in float32 on a CPU, without gradients."""
    # PyTorch's default is MKL, which has half of oneDNN's speed on AMD processors.
    if torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(inputs, matrix, bias, "none", [], "")
    return functional.linear(inputs, matrix, bias)


class _Product(torch.autograd.Function):
    """Of two-dimensional inputs, so that the result is no view and callers may change it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, matrix)
        return multiply_floats(inputs, matrix, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, matrix = ctx.saved_tensors
        of_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return multiply_floats(gradient, matrix.T), multiply_floats(gradient.T, inputs.T), of_bias


class Linear(nn.Linear):
    """By default without a bias."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, inputs: Tensor) -> Tensor:
        is_plain = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (inputs.is_cpu and is_plain and inputs.numel()):
            return super().forward(inputs)
        rows = inputs.reshape(-1, self.in_features)
        return _Product.apply(rows, self.weight, self.bias).view(*inputs.shape[:-1], -1)


def with_fast_products(module: Any) -> Any:
    """Another library's network, changed in place. It pays for many rows at a time."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
    return module
