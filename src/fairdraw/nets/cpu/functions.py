"""The kernels as differentiable PyTorch functions of N×C×H×W tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fairdraw.nets.cpu import normalisation, products, winograd
from fairdraw.nets.cpu.process import match_threads
from fairdraw.nets.cpu.simd import LANES, Floats


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().contiguous().numpy()


def _pixels(images: Tensor) -> Floats:
    """The N×H×W×C view, which is no copy for a channels-last tensor."""
    return _array(images.permute(0, 2, 3, 1))


def _empty_images(like: Tensor, channels: int) -> Tensor:
    count, _, height, width = like.shape
    return like.new_empty(count, height, width, channels).permute(0, 3, 1, 2)


def _scratch(like: Tensor, out_channels: int) -> Floats:
    size = winograd.scratch_size(like.shape[1], out_channels)
    return like.new_empty(match_threads(), size).numpy()


def transform_filters(weight: Tensor) -> Tensor:
    """An out×in×3×3 weight in the form that `Convolution` multiplies by."""
    out_channels, in_channels = weight.shape[:2]
    filters = weight.new_empty(winograd.POSITIONS, out_channels // LANES, in_channels, LANES)
    match_threads()
    winograd.transform_filters(_array(weight.permute(2, 3, 1, 0)), filters.numpy())
    return filters


def _convolve(images: Tensor, filters: Tensor, bias: Tensor, skip: Tensor | None) -> Tensor:
    channels = bias.shape[1]
    out = _empty_images(images, channels)
    added = _pixels(out[:0] if skip is None else skip)
    scratch = _scratch(images, channels)
    winograd.convolve(_pixels(images), filters.numpy(), _array(bias), added, _pixels(out), scratch)
    return out


class Convolution(torch.autograd.Function):
    """A padded 3×3 convolution, plus an N×C bias, plus an optional skip connection."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, weight: Tensor, filters: Tensor, bias: Tensor, skip: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(images, weight)
        return _convolve(images, filters, bias, skip)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        wants_images, wants_weight, _, wants_bias, wants_skip = ctx.needs_input_grad
        of_images = of_weight = None
        if wants_images:
            mirrored = transform_filters(weight.flip(2, 3).transpose(0, 1))
            of_images = _convolve(gradient, mirrored, images.new_zeros(images.shape[:2]), None)
        if wants_weight:
            out_channels, in_channels = weight.shape[:2]
            scratch = _scratch(images, out_channels)
            sums = weight.new_zeros(len(scratch), winograd.POSITIONS, in_channels, out_channels)
            taps = weight.new_empty(3, 3, in_channels, out_channels)
            winograd.filter_gradient(
                _pixels(images), _pixels(gradient), sums.numpy(), taps.numpy(), scratch
            )
            of_weight = taps.permute(3, 2, 0, 1)
        of_bias = gradient.sum((2, 3)) if wants_bias else None
        return of_images, of_weight, None, of_bias, gradient if wants_skip else None


class NormSiLU(torch.autograd.Function):
    """Group normalisation with an N×C weight and bias, then SiLU."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        count, channels = images.shape[:2]
        out, moments = _empty_images(images, channels), images.new_empty(count, 2, channels)
        match_threads()
        affine = _array(weight), _array(bias), moments.numpy()
        normalisation.forward(_pixels(images), groups, epsilon, *affine, _pixels(out))
        ctx.groups = groups
        ctx.save_for_backward(images, weight, bias, moments)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, bias, moments = ctx.saved_tensors
        out, per_image = _empty_images(images, images.shape[1]), torch.zeros_like(moments)
        affine = _array(weight), _array(bias), moments.numpy(), per_image.numpy()
        normalisation.backward(
            _pixels(images), _pixels(gradient), ctx.groups, *affine, _pixels(out)
        )
        of_bias, of_weight = per_image.unbind(1)
        return out, None, of_weight, of_bias, None


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for equal batch shapes, without gradients."""
    out = left.new_empty(*left.shape[:-1], right.shape[-1])
    match_threads()
    products.multiply(*(_array(each.flatten(0, -3)) for each in (left, right, out)))
    return out
