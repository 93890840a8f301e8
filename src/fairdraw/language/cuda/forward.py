"""The network's matrices on the device, and one pass through them."""

from typing import Any

import torch
import triton
from torch import Tensor

from fairdraw.files.adapters import Adapter
from fairdraw.language.cuda import kernels
from fairdraw.language.llama_weights import LlamaWeights, Stack
from fairdraw.language.matrices import read_matrix

_GATE_SPAN = 512
# A pass of fewer tokens splits their keys, so as to have about this many programs for each head.
_PROGRAMS_PER_HEAD = 32


def multiply_into_float32(left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return left @ right
    return torch.mm(left, right, out_dtype=torch.float32)


class Product:
    """A stack's matrix. An adapter stays apart, as narrow weights would round it away."""

    def __init__(
        self, stored: LlamaWeights, stack: Stack, matrix: Tensor, adapter: Adapter | None
    ) -> None:
        self._matrix, biases = matrix.T, stored.biases(stack)
        self._biases = torch.tensor(biases, device=matrix.device) if biases.any() else None
        factors = (adapter and adapter.stacked(stack.heights)) or ()
        self._factors = [torch.tensor(each, device=matrix.device).T for each in factors]

    def __call__(self, terms: Tensor) -> Tensor:
        """Tokens × terms × inputs → tokens × terms × outputs."""
        products = multiply_into_float32(terms.flatten(0, 1), self._matrix)
        products = products.unflatten(0, terms.shape[:2])
        if self._biases is not None:
            products[:, 0].add_(self._biases)
        if self._factors:
            down, up = self._factors
            products[:, 0].addmm_(terms.sum(1, dtype=torch.float32) @ down, up)
        return products


class Network:
    def __init__(self, stored: LlamaWeights, device: torch.device, adapter: Adapter | None) -> None:
        def read(stack: Stack) -> Tensor:
            return read_matrix(stored, stack, torch.float32, device=device)

        def moved(*vectors: object) -> list[Tensor]:
            return [torch.tensor(each, device=device) for each in vectors]

        self._llama = llama = stored.llama
        self.embedding = read(stored.embedding)
        self._terms = 1 if self.embedding.dtype == torch.float32 else 3
        self._layers: list[tuple[Any, ...]] = [
            (
                *(Product(stored, each, read(each), adapter) for each in stored.stacks(layer)),
                *moved(*stored.layer_gains(layer), stored.head_gains(layer)),
            )
            for layer in range(len(llama.windows))
        ]
        self._frequencies, self._final_gains = moved(llama.frequencies, stored.final_gains())
        matrix = self.embedding if llama.tied else read(stored.head)
        self.head = Product(stored, stored.head, matrix, adapter)

    def __call__(self, table: Tensor) -> Tensor:
        """The terms of each token's last state, normalised for the `head`.

        The rows of `table` are the tokens, their positions, the addresses of their caches, and the
        `tile_starts`, of which the last repeats. It has one column more than tokens.
        """
        count, places = table.shape[1] - 1, table[1:]
        state = self.embedding[table[0, :count]].float()
        update = state.new_zeros(count, self._terms, self._llama.hidden)
        angles = places[0, :count, None].float() * self._frequencies
        turns = torch.cat([angles.cos(), angles.sin()], 1)
        for layer, parts in enumerate(self._layers):
            to_heads, mixing, gates, closing, first, second, head_gains = parts
            heads = to_heads(self._normalise(state, update, first))
            update = mixing(self._attend(heads, head_gains, turns, places, layer))
            update = closing(self._gate(gates(self._normalise(state, update, second))))
        return self._normalise(state, update, self._final_gains)

    def _new_terms(self, count: int, width: int) -> Tensor:
        return self.embedding.new_empty(count, self._terms, width)

    def _normalise(self, state: Tensor, update: Tensor, gains: Tensor) -> Tensor:
        (count, width), out = state.shape, self._new_terms(*state.shape)
        sizes = self._terms, width, triton.next_power_of_2(width)
        kernels.add_and_normalise[count,](
            state, update, gains, self._llama.epsilon, out, *sizes, num_warps=8
        )
        return out

    def _gate(self, both: Tensor) -> Tensor:
        out = self._new_terms(len(both), width := self._llama.inner)
        grid = len(both), triton.cdiv(width, _GATE_SPAN)
        kernels.gate[grid](both, out, self._terms, width, _GATE_SPAN)
        return out

    def _attend(
        self, heads: Tensor, gains: Tensor, turns: Tensor, places: Tensor, layer: int
    ) -> Tensor:
        llama, count, (positions, caches, tiles) = self._llama, len(heads), places
        size = llama.head_size, max(16, triton.next_power_of_2(llama.head_size))
        shape = len(llama.windows), llama.heads, llama.key_heads, *size
        queries = heads.new_empty(count, llama.heads, llama.head_size)
        kernels.rotate[count, llama.heads + 2 * llama.key_heads](
            heads, gains, turns, llama.epsilon, positions, caches, layer, queries,
            llama.normed_heads, self._terms, *shape, num_warps=1,
        )  # fmt: skip
        shares = max(1, min(kernels.MOST_SPLITS.value, _PROGRAMS_PER_HEAD // count))
        mixed, weights = (heads.new_empty(count, llama.heads, shares, n) for n in (size[0], 2))
        kernels.attend[count, llama.heads, shares](
            queries, tiles, positions, caches, layer, llama.windows[layer], mixed, weights, *shape,
            num_warps=4 if llama.head_size <= 64 else 8,
        )  # fmt: skip
        out = self._new_terms(count, llama.heads * llama.head_size)
        kernels.join[count, llama.heads](
            mixed, weights, shares, out, self._terms, llama.heads, *size, num_warps=1
        )
        return out
