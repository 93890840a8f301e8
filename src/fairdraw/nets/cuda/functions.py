"""The kernels as differentiable PyTorch functions of N×C×H×W tensors."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairdraw.nets.cuda import kernels

# A run of so many channels fills whole memory transactions.
_LEAST_SPAN = 32
_ADDED_AT_ONCE = 2048


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _by_groups(kernel: Any, groups: int, images: Tensor, *arguments: Any) -> None:
    count, channels, height, width = images.shape
    members = channels // groups
    spans = (n for n in range(members, channels, members) if not channels % n and n >= _LEAST_SPAN)
    span = next(spans, channels)
    sizes = height * width, channels, members, span, triton.next_power_of_2(span)
    with torch.cuda.device_of(images):
        kernel[count, channels // span](images, *arguments, *sizes, num_warps=8)


class NormSiLU(torch.autograd.Function):
    """Group normalisation with an N×C weight and bias of float32 and like strides, then SiLU."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        out = torch.empty_like(images := _channels_last(images))
        moments = weight.new_empty(len(images), 2, images.shape[1])
        affine = weight, bias, weight.stride(0)
        _by_groups(kernels.normalise, groups, images, *affine, epsilon, moments, out)
        ctx.groups = groups
        ctx.save_for_backward(images, weight, bias, moments)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, bias, moments = ctx.saved_tensors
        out, per_image = torch.empty_like(images), torch.empty_like(moments)
        given = images, _channels_last(gradient), weight, bias, weight.stride(0), moments
        _by_groups(kernels.normalise_backward, ctx.groups, *given, per_image, out)
        of_bias, of_weight = per_image.unbind(1)
        return out, None, of_weight, of_bias, None


class Addition(torch.autograd.Function):
    """Adds an N×C float32 bias, and an optional skip connection, to a convolution's output."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, bias: Tensor, skip: Tensor | None) -> Tensor:
        if (out := _channels_last(images)) is images:
            ctx.mark_dirty(images)
        count, channels, height, width = images.shape
        programs = count * triton.cdiv(channels * height * width, _ADDED_AT_ONCE)
        added = bias, bias.stride(0), None if skip is None else _channels_last(skip)
        with torch.cuda.device_of(images):
            kernels.add[programs,](out, *added, height * width, channels, _ADDED_AT_ONCE)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, wants_bias, wants_skip = ctx.needs_input_grad
        of_bias = gradient.sum((2, 3), dtype=torch.float32) if wants_bias else None
        return gradient, of_bias, gradient if wants_skip else None
