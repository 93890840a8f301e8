"""A whole forward pass as one compiled call."""

from typing import Any

import numpy as np
from numba import njit

from fairdraw.language.cpu import layout
from fairdraw.language.cpu.attention import attend, attention_scratch, remember
from fairdraw.language.cpu.layout import Network, Rows
from fairdraw.language.cpu.products import PANEL, SLAB, multiply
from fairdraw.language.cpu.teamwork import Board, await_jobs, finish_job, take_job
from fairdraw.nets.cpu.simd import (
    LANES,
    LINE,
    Floats,
    exp,
    helper,
    lane_sum,
    load,
    load_pair,
    routine,
    store,
    zeros,
)

_JOBS_PER_THREAD = 4


@helper
def _embed(net: Network, step: Any, token: int, out: Floats, scratch: Floats) -> None:
    """Embeddings are columns of panels, so that a tied output head needs no second copy."""
    panel, column = divmod(token, PANEL)
    scale = net.vectors[step.vectors + 2 * panel * PANEL + column]
    for index in range(step.depth):
        low, high = load_pair(net.weights, step.weights + (panel * step.depth + index) * PANEL)
        store(scratch, 0, low)
        store(scratch, LANES, high)
        out[index] = scratch[column] * scale


@helper
def _normalise(net: Network, step: Any, work: Floats, source: int, target: int) -> None:
    squares = zeros()
    for at in range(source, source + step.depth, LANES):
        squares = squares + load(work, at) * load(work, at)
    scale = 1 / np.sqrt(lane_sum(squares) / step.depth + net.epsilon)
    for at in range(0, step.depth, LANES):
        gains = load(net.vectors, step.vectors + at)
        store(work, target + at, load(work, source + at) * scale * gains)


@helper
def _lower(net: Network, step: Any, unit: int, count: int, work: Floats) -> None:
    """One row of an adapter's first factor, times `count` inputs."""
    for row in range(0, count * net.width, net.width):
        sums = zeros()
        for at in range(0, step.depth, LANES):
            weights = load(net.vectors, step.vectors + unit * step.depth + at)
            sums = sums + load(work, row + step.source + at) * weights
        work[row + step.target + unit] = lane_sum(sums)


@helper
def _column(net: Network, step: Any, panel: int, lane: int, scratch: Floats, sums: int) -> Any:
    at = step.vectors + 2 * panel * PANEL + lane
    value = load(scratch, sums + lane) * load(net.vectors, at) + load(net.vectors, at + PANEL)
    return value + load(scratch, sums + PANEL + lane) if step.rank else value


@routine
def _project(
    net: Network, step: Any, unit: int, count: int, work: Floats, out: Any, scratch: Floats
) -> None:
    """One unit of a matrix step's output, for `count` rows. `out` is (array, row stride)."""
    array, stride = out
    panels = 2 if step.kind == layout.GATE else 1
    # Each row has the sums of the matrix in the scratch, and beside them those of the adapter.
    first, pair, anew = unit * panels, np.intp(2 * PANEL), np.bool_(False)
    for panel in range(panels):
        weights = net.weights, step.weights + (first + panel) * step.depth * PANEL, SLAB * PANEL
        at = panel * count * pair
        inputs = work, step.source, net.width
        multiply(count, inputs, weights, (scratch, at, pair, anew), step.depth)
        if step.rank:
            size, inputs = step.rank * PANEL, (work, step.lowered, net.width)
            raising = net.vectors, step.raising + (first + panel) * size, size
            multiply(count, inputs, raising, (scratch, at + PANEL, pair, anew), step.rank)
    for row in range(count):
        for lane in (0, LANES):
            at = row * stride + step.target + unit * PANEL + lane
            value = _column(net, step, first, lane, scratch, row * pair)
            if step.kind == layout.ADD:
                value = value + load(array, at)
            elif step.kind == layout.GATE:
                up = _column(net, step, first + 1, lane, scratch, (count + row) * pair)
                value = value / (1 + exp(0 - value)) * up
            store(array, at, value)


@helper
def _count_units(net: Network, step: Any, rows: Rows) -> int:
    if step.kind == layout.REMEMBER:
        return net.heads.keys
    if step.kind == layout.ATTEND:
        return net.heads.keys * (len(rows.tiles) - 1)
    if step.kind == layout.FINAL_NORM:
        return len(rows.wanted)
    if step.kind == layout.HEAD and not len(rows.wanted):
        return 0
    return step.units if step.kind >= layout.LOWER else len(rows.tokens)


@routine
def _work_through(
    net: Network,
    rows: Rows,
    work: Floats,
    logits: Floats,
    board: Board,
    threads: int,
    scratch: Floats,
) -> None:
    for index in range(len(net.steps)):
        step = net.steps[index]
        units = _count_units(net, step, rows)
        jobs = min(units, threads * _JOBS_PER_THREAD)
        job = take_job(board, index)
        while job < jobs:
            for unit in range(job * units // jobs, (job + 1) * units // jobs):
                target = unit * net.width + step.target
                if step.kind == layout.EMBED:
                    _embed(net, step, rows.tokens[unit], work[target:], scratch)
                elif step.kind in (layout.NORM, layout.FINAL_NORM):
                    row = unit if step.kind == layout.NORM else rows.wanted[unit]
                    _normalise(net, step, work, row * net.width + step.source, target)
                elif step.kind == layout.REMEMBER:
                    remember(net, step, rows, unit, work)
                elif step.kind == layout.ATTEND:
                    attend(net, step, rows, unit, work, scratch)
                elif step.kind == layout.LOWER:
                    _lower(net, step, unit, len(rows.tokens), work)
                elif step.kind == layout.HEAD:
                    out = logits, step.units * PANEL
                    _project(net, step, unit, len(rows.wanted), work, out, scratch)
                else:
                    _project(net, step, unit, len(rows.tokens), work, (work, net.width), scratch)
            finish_job(board, index)
            job = take_job(board, index)
        await_jobs(board, index, jobs)


@njit(nogil=True, cache=True)
def forward(
    net: Network, rows: Rows, work: Floats, logits: Floats, board: Board, threads: int
) -> None:
    """Run the steps of `net` on `rows`. Each of `threads` threads makes this same call."""
    size = max(4 * PANEL * len(rows.tokens), attention_scratch(net, rows))
    scratch = np.empty(size + LINE, np.float32)
    _work_through(
        net,
        rows,
        work,
        logits,
        board,
        threads,
        scratch[-np.intp(scratch.ctypes.data) // 4 % LINE :],
    )
