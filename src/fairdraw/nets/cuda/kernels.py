"""Group normalisation with its SiLU, and the sums that follow a convolution.

A program of the former has one image's run of SPAN channels, in whole groups of MEMBERS.
"""

import triton
import triton.language as tl

_AT_ONCE = tl.constexpr(8192)


@triton.jit
def _group_means(
    sums: tl.tensor, pixels: tl.tensor, MEMBERS: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each channel, from the sums of all."""
    groups = tl.arange(0, PADDED) // MEMBERS
    return tl.sum(tl.where(groups[:, None] == groups[None], sums[None], 0.0), 1) / (
        pixels * MEMBERS
    )


@triton.jit
def _places(
    pixels: tl.tensor, CHANNELS: tl.constexpr, SPAN: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The program's channels, which of them are real, and its first rows with their offsets."""
    lanes, rows = tl.arange(0, PADDED), tl.arange(0, _AT_ONCE // PADDED)[:, None]
    channels, first = tl.program_id(1) * SPAN + lanes, tl.program_id(0).to(tl.int64) * pixels
    return channels, lanes < SPAN, rows, (first + rows) * CHANNELS + channels[None]


@triton.jit(do_not_specialize=["pixels", "stride"])
def normalise(
    images: tl.tensor, weights: tl.tensor, biases: tl.tensor, stride: tl.tensor, epsilon: tl.tensor,
    moments: tl.tensor, out: tl.tensor, pixels: tl.tensor, CHANNELS: tl.constexpr,
    MEMBERS: tl.constexpr, SPAN: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """`moments` (N×2×C) receives means and inverse deviations. Weights are `stride` apart."""
    ROWS: tl.constexpr = _AT_ONCE // PADDED
    image = tl.program_id(0)
    channels, real, rows, offsets = _places(pixels, CHANNELS, SPAN, PADDED)
    sums, squares = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    for top in range(0, pixels, ROWS):
        inside = (top + rows < pixels) & real[None]
        value = tl.load(images + offsets + top * CHANNELS, inside, 0.0).to(tl.float32)
        sums, squares = sums + value, squares + value * value
    mean = _group_means(tl.sum(sums, 0), pixels, MEMBERS, PADDED)
    variance = _group_means(tl.sum(squares, 0), pixels, MEMBERS, PADDED) - mean * mean
    spread = tl.rsqrt(tl.maximum(variance, 0.0) + epsilon)
    tl.store(moments + 2 * image * CHANNELS + channels, mean, real)
    tl.store(moments + (2 * image + 1) * CHANNELS + channels, spread, real)
    scale = spread * tl.load(weights + image * stride + channels, real, 0.0)
    shift = tl.load(biases + image * stride + channels, real, 0.0) - mean * scale
    for top in range(0, pixels, ROWS):
        inside = (top + rows < pixels) & real[None]
        value = tl.load(images + offsets + top * CHANNELS, inside, 0.0).to(tl.float32)
        value = value * scale[None] + shift[None]
        tl.store(out + offsets + top * CHANNELS, value * tl.sigmoid(value), inside)


@triton.jit
def _before_silu(
    images: tl.tensor, gradient: tl.tensor, at: tl.tensor, inside: tl.tensor, settings: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The normalised values, and the gradient at SiLU's input."""
    mean, spread, weight, bias = settings
    standard = (tl.load(images + at, inside, 0.0).to(tl.float32) - mean[None]) * spread[None]
    value = standard * weight[None] + bias[None]
    opened, given = tl.sigmoid(value), tl.load(gradient + at, inside, 0.0).to(tl.float32)
    return standard, given * opened * (1 + value * (1 - opened))


@triton.jit(do_not_specialize=["pixels", "stride"])
def normalise_backward(
    images: tl.tensor, gradient: tl.tensor, weights: tl.tensor, biases: tl.tensor,
    stride: tl.tensor, moments: tl.tensor, affine: tl.tensor, out: tl.tensor, pixels: tl.tensor,
    CHANNELS: tl.constexpr, MEMBERS: tl.constexpr, SPAN: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """`affine` (N×2×C) receives each image's gradients of the bias and of the weight."""
    ROWS: tl.constexpr = _AT_ONCE // PADDED
    image = tl.program_id(0)
    channels, real, rows, offsets = _places(pixels, CHANNELS, SPAN, PADDED)
    pair, own = 2 * image * CHANNELS + channels, image * stride + channels
    spread, weight = (
        tl.load(moments + pair + CHANNELS, real, 0.0),
        tl.load(weights + own, real, 0.0),
    )
    settings = tl.load(moments + pair, real, 0.0), spread, weight, tl.load(biases + own, real, 0.0)
    sums, products = tl.zeros([ROWS, PADDED], tl.float32), tl.zeros([ROWS, PADDED], tl.float32)
    for top in range(0, pixels, ROWS):
        inside, at = (top + rows < pixels) & real[None], offsets + top * CHANNELS
        standard, inner = _before_silu(images, gradient, at, inside, settings)
        sums, products = sums + inner, products + inner * standard
    of_bias, of_weight = tl.sum(sums, 0), tl.sum(products, 0)
    tl.store(affine + pair, of_bias, real)
    tl.store(affine + pair + CHANNELS, of_weight, real)
    level = _group_means(of_bias * weight, pixels, MEMBERS, PADDED)
    slope = _group_means(of_weight * weight, pixels, MEMBERS, PADDED)
    for top in range(0, pixels, ROWS):
        inside, at = (top + rows < pixels) & real[None], offsets + top * CHANNELS
        standard, inner = _before_silu(images, gradient, at, inside, settings)
        pulled = inner * weight[None] - level[None] - standard * slope[None]
        tl.store(out + at, pulled * spread[None], inside)


@triton.jit(do_not_specialize=["pixels"])
def add(
    images: tl.tensor, biases: tl.tensor, stride: tl.tensor, skip: tl.tensor, pixels: tl.tensor,
    CHANNELS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """In place, SPAN values of one image to a program. `skip` may be None."""
    size = pixels * CHANNELS
    image, part = tl.program_id(0) // tl.cdiv(size, SPAN), tl.program_id(0) % tl.cdiv(size, SPAN)
    places = part * SPAN + tl.arange(0, SPAN)
    inside, at = places < size, image.to(tl.int64) * size + places
    value = tl.load(images + at, inside) + tl.load(biases + image * stride + places % CHANNELS)
    if skip is not None:
        value += tl.load(skip + at, inside)
    tl.store(images + at, value, inside)
