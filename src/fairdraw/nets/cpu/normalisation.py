"""Group normalisation fused with the SiLU that follows it: two passes over an image each way."""

from typing import Any

import numpy as np
from numba import prange

from fairdraw.nets.cpu.simd import LANES, Floats, exp, helper, kernel, load, store, store_all, zeros


@helper
def _average_groups(sums: Any, groups: int, pixels: int) -> None:
    """Replace each channel's sums by its group's means."""
    members = sums.shape[1] // groups
    for row in range(2):
        for first in range(0, sums.shape[1], members):
            total = 0.0
            for channel in range(first, first + members):
                total += sums[row, channel]
            for channel in range(first, first + members):
                sums[row, channel] = total / (members * pixels)


@kernel
def forward(
    images: Floats,
    groups: int,
    epsilon: float,
    weights: Floats,
    biases: Floats,
    moments: Floats,
    out: Floats,
) -> None:
    """`weights` and `biases` are N×C. `moments` (N×2×C) receives means and inverse deviations."""
    count, height, width, channels = images.shape
    for image in prange(count):
        start = image * height * width * channels
        weight, bias = weights[image], biases[image]
        # Float32 sums along a row, float64 across rows: large images lose no digits.
        row_sums, sums = np.empty((2, channels), np.float32), np.zeros((2, channels))
        for y in range(height):
            for channel in range(0, channels, LANES):
                total = squares = zeros()
                for x in range(width):
                    value = load(images, start + (y * width + x) * channels + channel)
                    total, squares = total + value, squares + value * value
                store_all(row_sums, channel, channels, (total, squares))
            for channel in range(channels):
                sums[0, channel] += row_sums[0, channel]
                sums[1, channel] += row_sums[1, channel]
        _average_groups(sums, groups, height * width)
        for channel in range(channels):
            variance = max(sums[1, channel] - sums[0, channel] ** 2, 0)
            moments[image, 0, channel] = sums[0, channel]
            moments[image, 1, channel] = 1 / np.sqrt(variance + epsilon)
        mean, spread = moments[image, 0], moments[image, 1]
        for at in range(start, start + height * width * channels, channels):
            for c in range(0, channels, LANES):
                standard = (load(images, at + c) - load(mean, c)) * load(spread, c)
                value = standard * load(weight, c) + load(bias, c)
                store(out, at + c, value / (1 + exp(0 - value)))


@kernel
def backward(
    images: Floats,
    gradient: Floats,
    groups: int,
    weights: Floats,
    biases: Floats,
    moments: Floats,
    affine: Floats,
    out: Floats,
) -> None:
    """`affine` (N×2×C zeros) receives each image's gradients of the bias and of the weight."""
    count, height, width, channels = images.shape
    for image in prange(count):
        start = image * height * width * channels
        weight, bias = weights[image], biases[image]
        pixels = range(start, start + height * width * channels, channels)
        mean, spread, sums = moments[image, 0], moments[image, 1], affine[image]
        for at in pixels:
            for c in range(0, channels, LANES):
                standard = (load(images, at + c) - load(mean, c)) * load(spread, c)
                value = standard * load(weight, c) + load(bias, c)
                gate = 1 / (1 + exp(0 - value))
                inner = load(gradient, at + c) * gate * (1 + value * (1 - gate))
                store(out, at + c, inner * load(weight, c))
                store(sums, c, load(sums, c) + inner)
                store(sums, channels + c, load(sums, channels + c) + inner * standard)
        means = np.empty((2, channels), np.float32)
        for c in range(channels):
            means[0, c], means[1, c] = sums[0, c] * weight[c], sums[1, c] * weight[c]
        _average_groups(means, groups, height * width)
        for at in pixels:
            for c in range(0, channels, LANES):
                standard = (load(images, at + c) - load(mean, c)) * load(spread, c)
                pull = load(means, c) + standard * load(means, channels + c)
                store(out, at + c, (load(out, at + c) - pull) * load(spread, c))
