"""Attention within a tree of tokens, and its gradient.

LANES queries go together, one in each lane, so that softmax needs no sum across lanes. They visit
only the runs of keys that any of them can see, and nothing is kept for the backward pass.
"""

from typing import Any

import numpy as np
from numba import prange

from fairdraw.language.tuning.cpu.rows import Numbers
from fairdraw.language.tuning.trees import Indices, Tree
from fairdraw.nets.cpu.products import ROWS, multiply_tile
from fairdraw.nets.cpu.simd import (
    LANES,
    Floats,
    broadcast,
    exp,
    helper,
    kernel,
    load,
    maximum,
    minimum,
    routine,
    store,
    zeros,
)

_HIDDEN = 1e30


def sight(tree: Tree) -> tuple[Floats, Indices, Indices]:
    """What each token sees, for the kernels.

    Returns:
        The index, end and position of each row, padded to whole blocks with rows that see only
        themselves; the first and the end key of each run; and where each block's runs start.
    """
    rows = np.arange(-(-len(tree.tokens) // LANES) * LANES)
    places = np.stack([rows, rows + 1, 0 * rows])
    places[1:, : len(tree.tokens)] = tree.ends, tree.positions
    starts = rows[::LANES, None]
    seen = (places[1].reshape(-1, ROWS).max(1) > starts) & (rows[::ROWS] < starts + LANES)
    blocks, edges = np.nonzero(np.diff(seen, prepend=False, append=False))
    firsts = np.searchsorted(blocks[::2], np.arange(len(starts) + 1))
    return places.astype(np.float32), ROWS * edges.reshape(-1, 2), firsts


@routine
def _add_product(left: Any, right: Any, out: Any, rows: int, depth: int, columns: int) -> None:
    """The operands are as for `multiply_tile`, and `out` is (array, offset, row stride)."""
    values, at, row_step, step = left
    panel, panel_at, panel_step = right
    array, out_at, out_step = out
    for column in range(0, columns, LANES):
        for row in range(0, rows, ROWS):
            these = values, at + row * row_step, row_step, step
            sums = multiply_tile(these, (panel, panel_at + column, panel_step), depth, panel_at)
            for index in range(ROWS):
                place = out_at + (row + index) * out_step + column
                store(array, place, load(array, place) + sums[index])


@routine
def _dots(keys: Floats, queries: Floats, runs: Indices, panel: Floats, out: Floats) -> None:
    """Keys × LANES products of the rows of two matrices. `panel` is scratch."""
    size, lanes, zero = len(panel) // LANES, np.intp(LANES), np.intp(0)
    for lane in range(LANES):
        for index in range(size):
            panel[np.uint64(index * LANES + lane)] = queries[np.uint64(lane * size + index)]
    for run in range(len(runs)):
        first, end = runs[run, 0], runs[run, 1]
        out[first * LANES : end * LANES] = 0
        left, result = (keys, first * size, size, np.intp(1)), (out, first * LANES, lanes)
        _add_product(left, (panel, zero, lanes), result, end - first, size, lanes)


@routine
def _mix(weights: Floats, values: Floats, runs: Indices, size: int, out: Floats) -> None:
    """Add to each query's row of `out` the keys' rows of `values`, by their weights."""
    lanes = np.intp(LANES)
    for run in range(len(runs)):
        first, end = runs[run, 0], runs[run, 1]
        left, right = (weights, first * LANES, np.intp(1), lanes), (values, first * size, size)
        _add_product(left, right, (out, np.intp(0), size), lanes, end - first, size)


@routine
def _spread(weights: Floats, values: Floats, runs: Indices, size: int, out: Floats) -> None:
    """Add to each key's row of `out` the queries' rows of `values`, by their weights."""
    lanes = np.intp(LANES)
    for run in range(len(runs)):
        first, end = runs[run, 0], runs[run, 1]
        left, right = (weights, first * LANES, lanes, np.intp(1)), (values, np.intp(0), size)
        _add_product(left, right, (out, first * size, size), end - first, lanes, size)


@helper
def _keys(runs: Indices, run: int) -> range:
    return range(runs[run, 0] * LANES, runs[run, 1] * LANES, LANES)


@routine
def _softmax(scores: Floats, places: Floats, start: int, window: int, runs: Indices) -> None:
    padded = places.shape[1]
    rows, positions = load(places, start), load(places, 2 * padded + start)
    peaks, sums = zeros() - _HIDDEN, zeros()
    for run in range(len(runs)):
        for key in range(runs[run, 0], runs[run, 1]):
            within = minimum(rows - key, broadcast(places, padded + key) - 1 - rows)
            near = broadcast(places, 2 * padded + key) - positions + (window - 1)
            score = load(scores, key * LANES) + minimum(minimum(within, near), 0) * _HIDDEN
            store(scores, key * LANES, score)
            peaks = maximum(peaks, score)
    for run in range(len(runs)):
        for at in _keys(runs, run):
            store(scores, at, exp(load(scores, at) - peaks))
            sums = sums + load(scores, at)
    for run in range(len(runs)):
        for at in _keys(runs, run):
            store(scores, at, load(scores, at) * (1 / sums))


@routine
def _softmax_backward(weights: Floats, gradient: Floats, runs: Indices) -> None:
    mean = zeros()
    for run in range(len(runs)):
        for at in _keys(runs, run):
            mean = mean + load(weights, at) * load(gradient, at)
    for run in range(len(runs)):
        for at in _keys(runs, run):
            store(gradient, at, load(weights, at) * (load(gradient, at) - mean))


@helper
def _shared_heads(count: int, queries: int, head: int) -> tuple[int, int]:
    """Where a query head's keys and values are among all `count` heads."""
    keys = (count - queries) // 2
    return queries + head * keys // queries, queries + keys + head * keys // queries


@kernel
def attend(
    heads: Floats, places: Floats, runs: Indices, firsts: Indices, window: int, out: Numbers
) -> None:
    """From what `rotate` gives, to tokens × (query heads × size)."""
    count, padded, size = heads.shape
    flat, width = heads.reshape(count, -1), out.shape[1]
    for head in prange(width // size):
        keys, values = _shared_heads(count, width // size, np.intp(head))
        weights, panel = np.empty(padded * LANES, np.float32), np.empty(size * LANES, np.float32)
        for block in range(padded // LANES):
            start, own = block * LANES, runs[firsts[block] : firsts[block + 1]]
            _dots(flat[keys], flat[head, start * size :], own, panel, weights)
            _softmax(weights, places, start, window, own)
            panel.fill(0)
            _mix(weights, flat[values], own, size, panel)
            for lane in range(LANES):
                for index in range(0, size, LANES):
                    at = (start + lane) * width + np.intp(head) * size + index
                    store(out, at, load(panel, lane * size + index))


@kernel
def attend_backward(
    heads: Floats,
    places: Floats,
    runs: Indices,
    firsts: Indices,
    window: int,
    gradient: Numbers,
    out: Floats,
) -> None:
    """For each query head, the gradients of its queries, keys and values: 3 × heads × … ."""
    count, padded, size = heads.shape
    flat, width = heads.reshape(count, -1), gradient.shape[1]
    sums = out.reshape(3, width // size, -1)
    for head in prange(width // size):
        keys, values = _shared_heads(count, width // size, np.intp(head))
        weights, pulls = np.empty(padded * LANES, np.float32), np.empty(padded * LANES, np.float32)
        panel, given = np.empty(size * LANES, np.float32), np.empty(size * LANES, np.float32)
        for part in range(3):
            sums[part, head].fill(0)
        for block in range(padded // LANES):
            start, own = block * LANES, runs[firsts[block] : firsts[block + 1]]
            queries = flat[head, start * size :]
            for lane in range(LANES):
                for index in range(0, size, LANES):
                    at = (start + lane) * width + np.intp(head) * size + index
                    store(given, lane * size + index, load(gradient, at))
            _dots(flat[keys], queries, own, panel, weights)
            _softmax(weights, places, start, window, own)
            _dots(flat[values], given, own, panel, pulls)
            _softmax_backward(weights, pulls, own)
            _mix(pulls, flat[keys], own, size, sums[0, head, start * size :])
            _spread(pulls, queries, own, size, sums[1, head])
            _spread(weights, given, own, size, sums[2, head])
