"""Rotary attention over each sequence's own cache."""

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

from fairdraw.language.cpu.layout import BLOCK, QUERY_TILE, Network, Rows, block_size
from fairdraw.language.cpu.products import PANEL, multiply
from fairdraw.nets.cpu.simd import (
    LANES,
    Floats,
    exp,
    helper,
    lane_max,
    lane_sum,
    load,
    maximum,
    routine,
    store,
    zeros,
)

_block_size = helper(block_size)


@intrinsic
def _floats_at(_: Any, address: Any, size: Any) -> Any:
    """As `numba.carray`, which needs the reference counting that these routines do without."""
    kind = types.float32[::1]

    def build(context: Any, builder: Any, _: Any, args: Any) -> Any:
        array, four = (
            context.make_array(kind)(context, builder),
            context.get_constant(types.intp, 4),
        )
        data = builder.inttoptr(args[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[four], itemsize=four, meminfo=None
        )
        return array._getvalue()

    return kind(types.intp, types.intp), build


@helper
def _head_cache(net: Network, step: Any, address: int, head: int) -> tuple[int, int]:
    """The address and size of one head's keys and values, in the block at `address`."""
    size = BLOCK * (net.heads.size + net.heads.padded)
    return address + 4 * size * (step.layer * net.heads.keys + head), size


@routine
def _rotate(
    net: Network, gains: int, turns: Floats, values: Floats, out: Floats, stride: int
) -> None:
    """Normalise one head if the network does, and turn it by its position."""
    half, scale = net.heads.size // 2, np.float32(1)
    if net.heads.normed:
        squares = 0.0
        for index in range(2 * half):
            squares += values[index] * values[index]
        scale = np.float32(1 / np.sqrt(squares / (2 * half) + net.epsilon))
    for index in range(half):
        first = values[index] * scale * net.vectors[gains + index]
        second = values[half + index] * scale * net.vectors[gains + half + index]
        out[index * stride] = first * turns[index] - second * turns[half + index]
        out[(half + index) * stride] = second * turns[index] + first * turns[half + index]


@routine
def remember(net: Network, step: Any, rows: Rows, head: int, work: Floats) -> None:
    """Put every token's key and value for one head into its cache."""
    size = net.heads.size
    for row in range(len(rows.tokens)):
        block, place = divmod(rows.positions[row], BLOCK)
        address = rows.caches[row] + 4 * block * _block_size(net.heads)
        cache = _floats_at(*_head_cache(net, step, address, head))
        key = row * net.width + step.source + (net.heads.queries + head) * size
        column = cache[place // PANEL * size * PANEL + place % PANEL :]
        _rotate(net, step.vectors + size, rows.turns[row], work[key:], column, np.intp(PANEL))
        value = key + net.heads.keys * size
        # A head's last vector may run on into its neighbour, and those lanes are never used.
        for index in range(0, size, LANES):
            at = BLOCK * size + index // PANEL * BLOCK * PANEL + place * PANEL + index % PANEL
            store(cache, at, load(work, value + index))


@helper
def _exponentiate(scores: Floats, start: int, end: int) -> np.float32:
    """Softmax weights within `start:end` and zeros outside. Returns their sum."""
    scores[:start] = -np.inf
    scores[end:] = -np.inf
    peaks = load(scores, 0)
    for at in range(LANES, len(scores), LANES):
        peaks = maximum(peaks, load(scores, at))
    peak = lane_max(peaks)
    for at in range(0, len(scores), LANES):
        store(scores, at, exp(load(scores, at) - peak))
    scores[:start] = 0
    scores[end:] = 0
    sums = zeros()
    for at in range(0, len(scores), LANES):
        sums = sums + load(scores, at)
    return lane_sum(sums)


@njit
def attention_scratch(net: Network, rows: Rows) -> int:
    """The floats that `attend` needs."""
    queries = min(QUERY_TILE, len(rows.tokens)) * net.heads.queries // net.heads.keys
    return queries * (net.heads.padded + rows.positions.max() + 2 * BLOCK + 1)


@routine
def attend(net: Network, step: Any, rows: Rows, job: int, work: Floats, scratch: Floats) -> None:
    """One tile of tokens, with all the query heads that share one head of keys."""
    heads, tiles = net.heads, len(rows.tiles) - 1
    head, tile = divmod(job, tiles)
    first, group, size = rows.tiles[tile], heads.queries // heads.keys, heads.size
    count = (rows.tiles[tile + 1] - first) * group
    cache = _floats_at(*_head_cache(net, step, rows.caches[first], head))
    block_step = _block_size(heads)
    end = rows.positions[rows.tiles[tile + 1] - 1] + 1
    start = max(0, rows.positions[first] + 1 - step.window) // BLOCK * BLOCK
    span = -((start - end) // PANEL) * PANEL
    # Scratch holds the queries, which the results later replace, then scores and their sums.
    scores, stride = count * heads.padded, span + LANES
    sums = scores + count * stride

    for query in range(count):
        row = first + query // group
        at = row * net.width + step.source + (head * group + query % group) * size
        out = scratch[query * heads.padded :]
        _rotate(net, step.vectors, rows.turns[row], work[at:], out, np.intp(1))
    for position in range(start, end, PANEL):
        keys = position // BLOCK * block_step + position % BLOCK * size
        result = scratch, scores + position - start, stride, np.bool_(False)
        multiply(
            count, (scratch, np.intp(0), heads.padded), (cache, keys, block_step), result, size
        )
    for query in range(count):
        seen = rows.positions[first + query // group] + 1 - start
        own = scratch[scores + query * stride :][:span]
        scratch[sums + query] = _exponentiate(own, max(0, seen - step.window), seen)
    for position in range(start, end, BLOCK):
        weights, depth = (scratch, scores + position - start, stride), min(BLOCK, end - position)
        for column in range(0, size, PANEL):
            values = position // BLOCK * block_step + BLOCK * (size + column)
            totals = scratch, column, heads.padded, position > start
            multiply(count, weights, (cache, values, block_step), totals, depth)
    for query in range(count):
        row = first + query // group
        out = work[row * net.width + step.target + (head * group + query % group) * size :]
        mixed, share = scratch[query * heads.padded :], np.float32(1) / scratch[sums + query]
        for index in range(size):
            out[index] = mixed[index] * share
