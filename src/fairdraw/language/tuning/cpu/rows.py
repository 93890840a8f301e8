"""Kernels that treat each token on its own, and their gradients."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from fairdraw.language.tuning.trees import Indices
from fairdraw.nets.cpu.simd import (
    LANES,
    Floats,
    exp,
    helper,
    kernel,
    lane_max,
    lane_sum,
    load,
    maximum,
    store,
    zeros,
)

Numbers = NDArray[Any]


@helper
def _norm_scale(values: Numbers, at: int, size: int, epsilon: float) -> np.float32:
    squares = zeros()
    for index in range(at, at + size, LANES):
        squares = squares + load(values, index) * load(values, index)
    return np.float32(1 / np.sqrt(lane_sum(squares) / size + epsilon))


@helper
def _through_norm(values: Numbers, at: int, epsilon: float, gradient: Floats) -> None:
    """Turn the gradient of normalised values into that of the values."""
    scale, dot = _norm_scale(values, at, len(gradient), epsilon), zeros()
    for index in range(0, len(gradient), LANES):
        dot = dot + load(gradient, index) * load(values, at + index)
    along = lane_sum(dot) * scale * scale / len(gradient)
    for index in range(0, len(gradient), LANES):
        store(gradient, index, (load(gradient, index) - load(values, at + index) * along) * scale)


@kernel
def add(state: Floats, update: Numbers, out: Floats) -> None:
    for row in prange(len(state)):
        for at in range(row * state.shape[1], (row + 1) * state.shape[1], LANES):
            store(out, at, load(state, at) + load(update, at))


@kernel
def normalise(state: Floats, gains: Floats, epsilon: float, out: Numbers) -> None:
    width = len(gains)
    for row in prange(len(state)):
        scale = _norm_scale(state, row * width, width, epsilon)
        for at in range(0, width, LANES):
            store(out, row * width + at, load(state, row * width + at) * scale * load(gains, at))


@kernel
def normalise_backward(
    state: Floats, gains: Floats, epsilon: float, gradient: Numbers, total: Floats
) -> None:
    """Add the state's gradient to `total`, and put a copy of the sum in place of `gradient`."""
    width = len(gains)
    for row in prange(len(state)):
        own, first = np.empty(width, np.float32), row * width
        for at in range(0, width, LANES):
            store(own, at, load(gradient, first + at) * load(gains, at))
        _through_norm(state, first, epsilon, own)
        for at in range(0, width, LANES):
            value = load(total, first + at) + load(own, at)
            store(total, first + at, value)
            store(gradient, first + at, value)


@kernel
def gate(both: Numbers, out: Numbers) -> None:
    """SiLU of each row's first half, times its second half."""
    width = out.shape[1]
    for row in prange(len(out)):
        for at in range(row * width, (row + 1) * width, LANES):
            value, up = load(both, at + row * width), load(both, at + (row + 1) * width)
            store(out, at, value / (1 + exp(0 - value)) * up)


@kernel
def gate_backward(both: Numbers, gradient: Numbers) -> None:
    """Put the gradient of `both` in its place."""
    width = gradient.shape[1]
    for row in prange(len(gradient)):
        for at in range(row * width, (row + 1) * width, LANES):
            first, second = at + row * width, at + (row + 1) * width
            value, up = load(both, first), load(both, second)
            opened = 1 / (1 + exp(0 - value))
            passed = load(gradient, at) * opened
            store(both, first, passed * up * (1 + value * (1 - opened)))
            store(both, second, passed * value)


@kernel
def rotate(
    heads: Numbers, gains: Floats, turns: Floats, queries: int, epsilon: float, out: Floats
) -> None:
    """Tokens × (queries, keys, values) → heads × tokens × size, with the first two turned.

    `gains` is as `LlamaWeights.head_gains` gives them. Heads are normalised unless `epsilon` < 0.
    """
    count, padded, size = out.shape
    half, turned = size // 2, (count + queries) // 2
    for row in prange(len(heads)):
        for head in range(count):
            at, to = (row * count + head) * size, (head * padded + row) * size
            if head >= turned:
                for index in range(0, size, LANES):
                    store(out, to + index, load(heads, at + index))
                continue
            scale = _norm_scale(heads, at, size, epsilon) if epsilon >= 0 else np.float32(1)
            for index in range(0, half, LANES):
                gain, turn = index + size * (head >= queries), row * size + index
                first = load(heads, at + index) * scale * load(gains, gain)
                second = load(heads, at + half + index) * scale * load(gains, half + gain)
                cosine, sine = load(turns, turn), load(turns, half + turn)
                store(out, to + index, first * cosine - second * sine)
                store(out, to + half + index, second * cosine + first * sine)


@kernel
def rotate_backward(
    heads: Numbers, gains: Floats, turns: Floats, epsilon: float, gradients: Floats
) -> None:
    """Put the gradient of `heads` in its place, from those that `attend_backward` gives."""
    _, queries, padded, size = gradients.shape
    half, count = size // 2, heads.shape[1] // size
    keys = (count - queries) // 2
    for row in prange(len(heads)):
        own = np.empty(size, np.float32)
        for head in range(count):
            # A head of keys or values sums over the query heads that share it.
            group = 1 if head < queries else queries // keys
            source = head if head < queries else queries + (head - queries) * group
            for index in range(0, size, LANES):
                total = zeros()
                for member in range(source, source + group):
                    total = total + load(gradients, (member * padded + row) * size + index)
                store(own, index, total)
            at = (row * count + head) * size
            if head < queries + keys:
                for index in range(0, half, LANES):
                    gain, turn = index + size * (head >= queries), row * size + index
                    first, second = load(own, index), load(own, half + index)
                    cosine, sine = load(turns, turn), load(turns, half + turn)
                    first, second = first * cosine + second * sine, second * cosine - first * sine
                    store(own, index, first * load(gains, gain))
                    store(own, half + index, second * load(gains, half + gain))
                if epsilon >= 0:
                    _through_norm(heads, at, epsilon, own)
            for index in range(0, size, LANES):
                store(heads, at + index, load(own, index))


@kernel
def score(logits: Numbers, targets: Indices, out: Floats) -> None:
    """Each target's log-probability. Its gradient takes the place of the logits."""
    width = logits.shape[1]
    for row in prange(len(logits)):
        weights, first, target = np.empty(width, np.float32), row * width, targets[row]
        peaks, sums = load(logits, first), zeros()
        for at in range(0, width, LANES):
            store(weights, at, load(logits, first + at))
            peaks = maximum(peaks, load(weights, at))
        peak = lane_max(peaks)
        lead = weights[target] - peak
        for at in range(0, width, LANES):
            store(weights, at, exp(load(weights, at) - peak))
            sums = sums + load(weights, at)
        total = lane_sum(sums)
        out[row] = lead - np.log(total)
        weights[target] -= total
        for at in range(0, width, LANES):
            store(logits, first + at, load(weights, at) * (-1 / total))
