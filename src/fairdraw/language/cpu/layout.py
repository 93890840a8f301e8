"""The records that the kernels work from: a network as a list of steps, and one pass's tokens."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fairdraw.nets.cpu.simd import Floats

Indices = NDArray[np.int64]

# Kinds of step. Those from LOWER on multiply by a matrix.
EMBED, NORM, FINAL_NORM, REMEMBER, ATTEND, LOWER, PROJECT, ADD, GATE, HEAD = range(10)

FIELDS = (
    "kind",
    "source",  # where in a token's row of activations the input starts
    "target",  # and the output
    "depth",  # the input's length
    "units",  # panels of output; for GATE, pairs of panels; for LOWER, single numbers
    "weights",  # the offset of the matrix
    "vectors",  # that of a norm's gains, each panel's scales and biases, or an adapter's rows
    "layer",
    "window",  # how many positions a token attends to
    "rank",  # how many numbers the LOWER step before has made for an adapter, if any
    "lowered",  # where in the row they are
    "raising",  # the offset among the vectors of the panels that add them to the output
)
STEP = np.dtype([(name, np.int64) for name in FIELDS])

# A cache holds BLOCK positions of every layer and head together, so that only the part in use is
# ever touched. For each head there are the keys, as panels of positions, and then the values.
BLOCK = 64
# The most tokens of one sequence that share a reading of its cache.
QUERY_TILE = 12


class Heads(NamedTuple):
    """`padded` is `size` rounded up to whole panels."""

    queries: int
    keys: int
    size: int
    padded: int
    layers: int
    normed: int


class Network(NamedTuple):
    """`width` is the length of a token's row of activations."""

    steps: NDArray[np.void]
    weights: NDArray[Any]
    vectors: Floats
    heads: Heads
    width: int
    epsilon: float


class Rows(NamedTuple):
    """The tokens of one pass, from any number of sequences.

    Attributes:
        caches: The address of each token's cache.
        turns: As `Llama.turns` gives them.
        tiles: The first row of each run of tokens that attend together, and the end of the last.
        wanted: The rows whose logits are wanted.
    """

    tokens: Indices
    positions: Indices
    caches: Indices
    turns: Floats
    tiles: Indices
    wanted: Indices


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def aligned_zeros(size: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line, and take memory only once touched."""
    length = size * np.dtype(dtype).itemsize
    raw = np.zeros(length + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:length].view(dtype)


def block_size(heads: Heads) -> int:
    return heads.layers * heads.keys * BLOCK * (heads.size + heads.padded)
