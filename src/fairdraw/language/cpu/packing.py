"""From a checkpoint to the steps and panels that the kernels run."""

import os
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fairdraw.errors import UserError
from fairdraw.files.weights import HOLDERS, StoredTensor, as_float32
from fairdraw.language.cpu import layout
from fairdraw.language.cpu.layout import Heads, Network, aligned_zeros, round_up
from fairdraw.language.cpu.products import PANEL
from fairdraw.language.cpu.teamwork import team
from fairdraw.language.llama import Llama, UnsupportedError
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


def pack(llama: Llama, tensors: Mapping[str, StoredTensor], int8: bool) -> Network:
    """With `int8`, each row of a matrix is rounded to 8 bits with a scale of its own."""
    types = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2}
    if not types or any(tensor.dtype not in HOLDERS for tensor in tensors.values()):
        raise UnsupportedError("the form of its weights")
    packer = _Packer(llama, tensors)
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

    def __init__(self, llama: Llama, tensors: Mapping[str, StoredTensor]) -> None:
        self.llama, self.tensors = llama, tensors
        self.weights = self.vectors = 0
        self.steps: list[tuple[int, ...]] = []
        self.bands: list[_Band] = []
        self.constants: list[tuple[int, Floats]] = []

    def lay_out(self) -> int:
        """Fill in the steps, and return the length of a token's row of activations."""
        llama = self.llama
        hidden, inner = llama.hidden, llama.inner
        queries, keys = llama.heads * llama.head_size, llama.key_heads * llama.head_size
        lengths = (hidden, hidden, queries + 2 * keys, queries, inner)
        state, normed, heads, mixed, gated, end = accumulate(
            (round_up(length, PANEL) for length in lengths), initial=0
        )
        embedding = self._matrix(hidden, {"model.embed_tokens": llama.vocabulary})
        self._step(layout.EMBED, 0, state, embedding)
        for layer, window in enumerate(llama.windows):
            name = f"model.layers.{layer}"
            attention, mlp = f"{name}.self_attn", f"{name}.mlp"
            self._step(layout.NORM, state, normed, self._norm(f"{name}.input_layernorm"))
            sizes = {"q": queries, "k": keys, "v": keys}
            matrix = self._matrix(hidden, {f"{attention}.{x}_proj": n for x, n in sizes.items()})
            self._step(layout.PROJECT, normed, heads, matrix)
            gains = self._head_gains(attention)
            for kind in (layout.REMEMBER, layout.ATTEND):
                self._step(kind, heads, mixed, gains, layer, window)
            matrix = self._matrix(queries, {f"{attention}.o_proj": hidden})
            self._step(layout.ADD, mixed, state, matrix)
            self._step(layout.NORM, state, normed, self._norm(f"{name}.post_attention_layernorm"))
            matrix = self._matrix(hidden, {f"{mlp}.gate_proj": inner}, {f"{mlp}.up_proj": inner})
            self._step(layout.GATE, normed, gated, matrix)
            self._step(layout.ADD, gated, state, self._matrix(inner, {f"{mlp}.down_proj": hidden}))
        self._step(layout.FINAL_NORM, state, normed, self._norm("model.norm"))
        head = embedding if llama.tied else self._matrix(hidden, {"lm_head": llama.vocabulary})
        self._step(layout.HEAD, normed, 0, head)
        # An odd number of cache lines spreads the rows over the cache's sets.
        return round_up(end, 2 * LINE) + LINE

    def _step(
        self,
        kind: int,
        source: int,
        target: int,
        data: Sequence[int],
        layer: int = 0,
        window: int = 0,
    ) -> None:
        """`data` is the step's depth, units, and offsets of weights and vectors."""
        self.steps.append((kind, source, target, *data, layer, window))

    def _tensor(self, name: str, *shape: int) -> StoredTensor:
        if name not in self.tensors:
            raise UnsupportedError(f"weights without {name}")
        if (tensor := self.tensors[name]).shape != shape:
            raise UserError(
                f"{name} in {tensor.path} has the shape {tensor.shape}, and config.json says "
                f"{shape}. Fetch the model again."
            )
        return tensor

    def _vector(self, name: str, size: int) -> Floats:
        return as_float32(self._tensor(name, size).read())

    def _gains(self, values: Floats) -> tuple[int, ...]:
        at = self.vectors
        self.constants.append((at, values))
        self.vectors += round_up(len(values), PANEL)
        return len(values), 0, 0, at

    def _norm(self, name: str) -> tuple[int, ...]:
        return self._gains(self._vector(f"{name}.weight", self.llama.hidden))

    def _head_gains(self, name: str) -> tuple[int, ...]:
        """Those of queries, which also carry the scores' scale, and then those of keys."""
        size = self.llama.head_size
        queries = keys = np.ones(size, np.float32)
        if self.llama.normed_heads:
            queries, keys = (self._vector(f"{name}.{x}_norm.weight", size) for x in "qk")
        return self._gains(np.concatenate([queries * size**-0.5, keys]))

    def _matrix(self, depth: int, *stacks: dict[str, int]) -> tuple[int, ...]:
        """Each stack names matrices, with their heights. The stacks' panels alternate."""
        units = -(-sum(stacks[0].values()) // PANEL)
        data = depth, units, self.weights, self.vectors
        for index, stack in enumerate(stacks):
            for number, (pieces, biases) in enumerate(self._cut(depth, stack)):
                columns = number * _BAND * len(stacks) + index * PANEL
                places = self.weights + columns * depth, self.vectors + 2 * columns
                self.bands.append(_Band(pieces, biases, *places, len(stacks)))
        self.weights += units * len(stacks) * PANEL * depth
        self.vectors += units * len(stacks) * PANEL * 2
        return data

    def _cut(self, depth: int, stack: dict[str, int]) -> list[tuple[Pieces, Floats]]:
        """The pieces and biases of each band of the stacked matrices."""
        tensors = [self._tensor(f"{name}.weight", rows, depth) for name, rows in stack.items()]
        biases = np.concatenate(
            [
                self._vector(f"{name}.bias", rows)
                if name.rpartition(".")[2].removesuffix("_proj") in self.llama.biased
                else np.zeros(rows, np.float32)
                for name, rows in stack.items()
            ]
        )
        tops = list(accumulate(stack.values(), initial=0))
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
