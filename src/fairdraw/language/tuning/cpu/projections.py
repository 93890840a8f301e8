"""Frozen matrices at their stored width, with the adapters that train beside them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.language.llama_weights import LlamaWeights, Stack
from fairdraw.language.matrices import read_matrix
from fairdraw.nets.products import multiply_floats

# So many weights are widened at a time, and stay in the cache until they are used.
_WIDENED_AT_ONCE = 1 << 21


def multiply(inputs: Tensor, matrix: Tensor) -> Tensor:
    """`inputs @ matrix.T`, in the type of the inputs."""
    if inputs.dtype != torch.float32:
        return functional.linear(inputs, matrix)
    rows = max(256, _WIDENED_AT_ONCE // matrix.shape[1] // 64 * 64)
    parts = [multiply_floats(inputs, part.float()) for part in matrix.split(rows)]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Projection:
    """A stack of matrices. The layers of `module` with their names may have adapters."""

    def __init__(
        self, stored: LlamaWeights, stack: Stack, dtype: torch.dtype, module: nn.Module
    ) -> None:
        self._matrix, self._dtype = read_matrix(stored, stack, dtype), dtype
        bias = torch.from_numpy(stored.biases(stack))
        self._bias = bias.to(dtype) if bias.any() else None
        self._layers = [(module.get_submodule(name), rows) for name, rows in stack.heights.items()]

    def _adapters(self) -> Iterator[tuple[Any, slice, slice]]:
        """Each adapter, with its places among the stack's outputs and among its ranks."""
        top = left = 0
        for layer, height in self._layers:
            if update := getattr(layer, "lora", None):
                yield update, slice(top, top + height), slice(left, left := left + len(update.down))
            top += height

    def refresh(self) -> None:
        """Stack the adapters as they are now, so that all of them take one product."""
        adapters = list(self._adapters())
        rank = adapters[-1][2].stop if adapters else 0
        self._down = torch.empty(rank, self._matrix.shape[1], dtype=self._dtype)
        self._up = torch.zeros(rank, len(self._matrix), dtype=self._dtype)
        for update, outputs, ranks in adapters:
            self._down[ranks], self._up[ranks, outputs] = update.down, (update.scale * update.up).T

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and the adapters' low-rank activations."""
        outputs, low = multiply(inputs, self._matrix), inputs @ self._down.T
        if self._bias is not None:
            outputs += self._bias
        return outputs.addmm_(low, self._up) if len(self._up) else outputs, low

    def backward(
        self, inputs: Tensor, low: Tensor, gradient: Tensor, found: dict[Tensor, Tensor]
    ) -> Tensor:
        """The gradient of the inputs. Those of the adapters' factors go into `found`."""
        of_inputs = multiply(gradient, self._matrix.T)
        if not len(self._up):
            return of_inputs
        of_low = gradient @ self._up.T
        of_down, of_up = (of_low.T @ inputs).float(), (low.T @ gradient).float()
        for update, outputs, ranks in self._adapters():
            found[update.down] = of_down[ranks]
            found[update.up] = update.scale * of_up[ranks, outputs].T
        return of_inputs.addmm_(of_low, self._down)
