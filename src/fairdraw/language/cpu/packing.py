"""From a checkpoint to the steps and panels that the kernels run."""

import os
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fairdraw.files.adapters import Adapter
from fairdraw.files.weights import HOLDERS, StoredTensor, as_float32
from fairdraw.language.cpu import layout
from fairdraw.language.cpu.layout import Heads, Network, aligned_zeros, round_up
from fairdraw.language.cpu.products import PANEL
from fairdraw.language.cpu.teamwork import team
from fairdraw.language.llama_weights import LlamaWeights, Stack
from fairdraw.nets.cpu.simd import HAS_FLOAT16, LANES, LINE, Floats

# Rows that are packed at once: whole panels, and enough of them to hide Python's overhead.
_BAND = 256

# Rows of stored matrices, as (tensor, first row, end).
Pieces = list[tuple[StoredTensor, int, int]]


class _Band(NamedTuple):
    """Rows that fill every `stride`th panel from the given offsets on."""

    pieces: Pieces
    biases: Floats
    weights_at: int
    vectors_at: int
    stride: int


def pack(stored: LlamaWeights, int8: bool, adapter: Adapter | None) -> Network:
    """With `int8`, each row of a matrix is rounded to 8 bits with a scale of its own."""
    llama, types, packer = stored.llama, stored.types, _Packer(stored, adapter)
    width = packer.lay_out()
    as_stored = len(types) == 1 and (HAS_FLOAT16 or types != {"F16"})
    holder = np.int8 if int8 else HOLDERS[types.pop()] if as_stored else np.float32
    weights, vectors = aligned_zeros(packer.weights, holder), aligned_zeros(packer.vectors)
    for at, values in packer.constants:
        vectors[at : at + len(values)] = values
    list(team(os.getpid()).map(lambda band: _fill(band, weights, vectors), packer.bands))
    padded, layers = round_up(llama.head_size, PANEL), len(llama.windows)
    heads = Heads(
        llama.heads, llama.key_heads, llama.head_size, padded, layers, int(llama.normed_heads)
    )
    steps = np.array(packer.steps, layout.STEP)
    return Network(steps, weights, vectors, heads, width, llama.epsilon)


def _fill(band: _Band, weights: NDArray[Any], vectors: Floats) -> None:
    parts = [tensor.read(start, stop) for tensor, start, stop in band.pieces]
    parts = [part if part.dtype == weights.dtype else as_float32(part) for part in parts]
    rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
    panels, columns = np.divmod(np.arange(len(rows)), PANEL)
    panels *= band.stride
    places = band.vectors_at + 2 * PANEL * panels + columns
    vectors[places], vectors[places + PANEL] = 1, band.biases
    if weights.dtype == np.int8:
        vectors[places] = np.maximum(np.abs(rows).max(1), 1e-30) / 127
        rows = np.rint(rows / vectors[places, None]).astype(np.int8)
    if weights.dtype == np.uint16:  # the order in which `load_pair` reads bfloat16
        columns = columns % LANES * 2 + columns // LANES
    _transpose(rows, band.weights_at + panels * rows.shape[1] * PANEL + columns, weights)


@njit(nogil=True, cache=True)
def _transpose(rows: NDArray[Any], starts: NDArray[np.int64], weights: NDArray[Any]) -> None:
    """Each row becomes a panel's column, from its start on. Tiles keep both sides in the cache."""
    for first in range(0, len(rows), PANEL):
        for start in range(0, rows.shape[1], 128):
            for row in range(first, min(first + PANEL, len(rows))):
                values, column = (
                    rows[row, start : start + 128],
                    weights[starts[row] + start * PANEL :],
                )
                for index in range(len(values)):
                    column[np.uint64(index * PANEL)] = values[index]


class _Packer:
    """Gives every tensor its place, in the order of use, before anything large is read."""

    def __init__(self, stored: LlamaWeights, adapter: Adapter | None) -> None:
        self.stored, self.adapter = stored, adapter
        self.weights = self.vectors = self.lowered = 0
        self.steps: list[tuple[int, ...]] = []
        self.bands: list[_Band] = []
        self.constants: list[tuple[int, Floats]] = []

    def lay_out(self) -> int:
        """Fill in the steps, and return the length of a token's row of activations."""
        stored, llama = self.stored, self.stored.llama
        queries, keys = llama.heads * llama.head_size, llama.key_heads * llama.head_size
        ranks = 3 * self.adapter.rank if self.adapter else 0
        lengths = (llama.hidden, llama.hidden, queries + 2 * keys, queries, llama.inner, ranks)
        state, normed, heads, mixed, gated, self.lowered, end = accumulate(
            (round_up(length, PANEL) for length in lengths), initial=0
        )
        embedding = self._matrix(stored.embedding)
        self._step(layout.EMBED, 0, state, embedding)
        for layer, window in enumerate(llama.windows):
            stacks, (first, second) = stored.stacks(layer), stored.layer_gains(layer)
            self._step(layout.NORM, state, normed, self._gains(first))
            self._product(layout.PROJECT, normed, heads, stacks.heads)
            gains = self._gains(stored.head_gains(layer))
            for kind in (layout.REMEMBER, layout.ATTEND):
                self._step(kind, heads, mixed, gains, layer=layer, window=window)
            self._product(layout.ADD, mixed, state, stacks.mixing)
            self._step(layout.NORM, state, normed, self._gains(second))
            self._product(layout.GATE, normed, gated, stacks.gates)
            self._product(layout.ADD, gated, state, stacks.closing)
        self._step(layout.FINAL_NORM, state, normed, self._gains(stored.final_gains()))
        self._product(layout.HEAD, normed, 0, stored.head, embedding if llama.tied else None)
        # An odd number of cache lines spreads the rows over the cache's sets.
        return round_up(end, 2 * LINE) + LINE

    def _step(self, kind: int, source: int, target: int, data: Sequence[int], **more: int) -> None:
        """`data` is the step's depth, units, and offsets of weights and vectors."""
        first = (kind, source, target, *data)
        self.steps.append((*first, *(more.get(name, 0) for name in layout.FIELDS[len(first) :])))

    def _constant(self, values: Floats) -> int:
        at = self.vectors
        self.constants.append((at, values.ravel()))
        self.vectors += round_up(values.size, PANEL)
        return at

    def _gains(self, values: Floats) -> tuple[int, ...]:
        return len(values), 0, 0, self._constant(values)

    def _product(
        self, kind: int, source: int, target: int, stack: Stack, data: Sequence[int] | None = None
    ) -> None:
        """An adapter stays apart, in float32: added to narrow weights it would be rounded away."""
        depth, heights = stack
        parts = [Stack(depth, dict([each])) for each in heights.items()]
        parts = parts if kind == layout.GATE else [stack]
        data = data or self._matrix(*parts)
        if not (self.adapter and (factors := self.adapter.stacked(heights))):
            self._step(kind, source, target, data)
            return
        down, up = factors
        rows = np.pad(down, ((0, 0), (0, -depth % PANEL)))
        self._step(layout.LOWER, source, self.lowered, (*rows.shape[::-1], 0, self._constant(rows)))
        up = up.reshape(len(parts), -1, len(down))
        up = np.pad(up, ((0, 0), (0, -up.shape[1] % PANEL), (0, 0)))
        at = self._constant(up.reshape(len(parts), -1, PANEL, len(down)).transpose(1, 0, 3, 2))
        self._step(kind, source, target, data, rank=len(down), lowered=self.lowered, raising=at)

    def _matrix(self, *stacks: Stack) -> tuple[int, ...]:
        """The stacks' panels alternate."""
        depth, units = stacks[0].depth, -(-sum(stacks[0].heights.values()) // PANEL)
        data = depth, units, self.weights, self.vectors
        for index, stack in enumerate(stacks):
            for number, (pieces, biases) in enumerate(self._cut(stack)):
                columns = number * _BAND * len(stacks) + index * PANEL
                places = self.weights + columns * depth, self.vectors + 2 * columns
                self.bands.append(_Band(pieces, biases, *places, len(stacks)))
        self.weights += units * len(stacks) * PANEL * depth
        self.vectors += units * len(stacks) * PANEL * 2
        return data

    def _cut(self, stack: Stack) -> list[tuple[Pieces, Floats]]:
        """The pieces and biases of each band of the stacked matrices."""
        tensors, biases = self.stored.matrices(stack), self.stored.biases(stack)
        tops = list(accumulate(stack.heights.values(), initial=0))
        return [
            (
                [
                    (tensor, max(0, start - top), start + _BAND - top)
                    for tensor, top in zip(tensors, tops, strict=False)
                    if top - _BAND < start < top + tensor.shape[0]
                ],
                biases[start : start + _BAND],
            )
            for start in range(0, tops[-1], _BAND)
        ]
