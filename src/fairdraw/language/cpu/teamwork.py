"""Threads that share the jobs of a pass, step by step, without leaving compiled code.

A thread waits for jobs to be finished, never for other threads to arrive. So any number of them
gets the pass done, and a slow core simply takes fewer jobs.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
from numba import config, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from fairdraw.nets.cpu.simd import helper

# The processes that a launcher starts on one machine share its cores.
THREADS = max(1, config.NUMBA_NUM_THREADS // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
# Each step's two counters, of jobs taken and of jobs finished, have a cache line each.
_TAKEN, _FINISHED, _STEP = 0, 8, 16

Board = NDArray[np.int64]


def new_board(steps: int) -> Board:
    return np.zeros(steps * _STEP, np.int64)


@cache
def team(process: int) -> ThreadPoolExecutor:
    """Keyed by process id, as a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="fairdraw")


def run_together(threads: int, work: Callable[..., None], *args: Any) -> None:
    """Call `work` here and on other threads. One that starts late finds nothing left to do."""
    try:
        for _ in range(threads - 1):
            team(os.getpid()).submit(work, *args)
    finally:  # even after Ctrl-C, or a helper would outlive the memory that it works on
        work(*args)


def _counter(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(
        context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]]
    )


@intrinsic
def _increment(_: Any, board: Any, index: Any) -> Any:
    """Add one atomically, and give the value before."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = context.get_constant(types.int64, 1)
        return builder.atomic_rmw(
            "add", _counter(context, builder, signature, args), one, "acq_rel"
        )

    return types.int64(board, types.intp), build


@intrinsic
def _read(_: Any, board: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_counter(context, builder, signature, args), "acquire", 8)

    return types.int64(board, types.intp), build


@helper
def take_job(board: Board, step: int) -> int:
    return _increment(board, step * _STEP + _TAKEN)


@helper
def finish_job(board: Board, step: int) -> None:
    _increment(board, step * _STEP + _FINISHED)


@helper
def await_jobs(board: Board, step: int, jobs: int) -> None:
    while _read(board, step * _STEP + _FINISHED) < jobs:
        pass
