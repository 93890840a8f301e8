"""Products with a panel: PANEL columns of a matrix, stored one row after another.

A panel is read once, front to back, and widened in registers, however many tokens it meets. So a
few tokens cost what one does: the time to fetch the weights.
"""

from typing import Any

import numpy as np

from fairdraw.nets.cpu.simd import (
    LANES,
    Floats,
    broadcast,
    helper,
    load,
    load_pair,
    prefetch_pair,
    routine,
    store,
    zeros,
)

PANEL = 2 * LANES
# Six pairs of sums and their operands fill the registers of AVX-512, AVX2 and NEON alike.
_TILE = 6
# So many rows of a panel stay in the first-level cache while every tile passes over them.
SLAB = 128


@helper
def _add(sums: Any, left: Floats, at: int, weights: Any) -> Any:
    value = broadcast(left, at)
    return sums[0] + value * weights[0], sums[1] + value * weights[1]


@helper
def _put(sums: Any, out: Floats, at: int, add: bool) -> None:
    low, high = sums
    if add:
        low, high = low + load(out, at), high + load(out, at + LANES)
    store(out, at, low)
    store(out, at + LANES, high)


@helper
def _tile(rows: int, left: Any, right: Any, result: Any, depth: int) -> None:
    """Inlined with `rows` a constant, so that the compiler drops the rows that are not there."""
    values, at, stride = left
    panel, panel_at, fetch_at, fetch_step = right
    out, out_at, out_stride, add = result
    a = b = c = d = e = f = zeros(), zeros()
    for k in range(depth):
        weights = load_pair(panel, panel_at + k * PANEL)
        prefetch_pair(panel, fetch_at + k * fetch_step)
        a = _add(a, values, at + k, weights)
        if rows > 1:
            b = _add(b, values, at + k + stride, weights)
        if rows > 2:
            c = _add(c, values, at + k + 2 * stride, weights)
        if rows > 3:
            d = _add(d, values, at + k + 3 * stride, weights)
        if rows > 4:
            e = _add(e, values, at + k + 4 * stride, weights)
        if rows > 5:
            f = _add(f, values, at + k + 5 * stride, weights)
    _put(a, out, out_at, add)
    if rows > 1:
        _put(b, out, out_at + out_stride, add)
    if rows > 2:
        _put(c, out, out_at + 2 * out_stride, add)
    if rows > 3:
        _put(d, out, out_at + 3 * out_stride, add)
    if rows > 4:
        _put(e, out, out_at + 4 * out_stride, add)
    if rows > 5:
        _put(f, out, out_at + 5 * out_stride, add)


@helper
def _two_slabs(left: Any, right: Any, result: Any) -> None:
    """One row has too few sums to hide an addition's latency. They are added as `_tile` would."""
    values, at = left
    panel, panel_at, fetch_at = right
    out, out_at, add = result
    first = second = zeros(), zeros()
    for k in range(SLAB):
        prefetch_pair(panel, fetch_at + 2 * k * PANEL)
        prefetch_pair(panel, fetch_at + (2 * k + 1) * PANEL)
        first = _add(first, values, at + k, load_pair(panel, panel_at + k * PANEL))
        later = SLAB + k
        second = _add(second, values, at + later, load_pair(panel, panel_at + later * PANEL))
    _put(first, out, out_at, add)
    _put(second, out, out_at, np.bool_(True))


@routine
def multiply(rows: int, left: Any, right: Any, result: Any, depth: int) -> None:
    """`rows` × `depth` values times a panel of `depth` rows.

    Args:
        left: (array, offset, row stride).
        right: (array, offset, how far ahead to prefetch).
        result: (array, offset, row stride, whether to add to what is there).
    """
    values, at, stride = left
    panel, panel_at, ahead = right
    out, out_at, out_stride, add = result
    tiles = -(-rows // _TILE)
    least, longer = divmod(rows, tiles)
    # Each tile prefetches its share, which keeps the memory busy while the others compute.
    fetch_step = -(-PANEL // tiles)
    # Wider weights wait for memory instead, and arrive sooner as one stream.
    paired = depth - depth % (2 * SLAB) if rows == 1 and panel.itemsize == 1 else 0
    for start in range(0, paired, 2 * SLAB):
        slab_at = panel_at + start * PANEL
        both = panel, slab_at, slab_at + 2 * ahead
        _two_slabs((values, at + start), both, (out, out_at, add or start > 0))
    for start in range(paired, depth, SLAB):
        span, slab_at, row = min(SLAB, depth - start), panel_at + start * PANEL, 0
        for tile in range(tiles):
            count = least + (tile < longer)
            these = values, at + row * stride + start, stride
            slab = panel, slab_at, slab_at + ahead + tile * span * fetch_step, fetch_step
            sums = out, out_at + row * out_stride, out_stride, add or start > 0
            if count == 1:
                _tile(np.intp(1), these, slab, sums, span)
            elif count == 2:
                _tile(np.intp(2), these, slab, sums, span)
            elif count == 3:
                _tile(np.intp(3), these, slab, sums, span)
            elif count == 4:
                _tile(np.intp(4), these, slab, sums, span)
            elif count == 5:
                _tile(np.intp(5), these, slab, sums, span)
            else:
                _tile(np.intp(6), these, slab, sums, span)
            row += count
