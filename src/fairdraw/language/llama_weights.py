"""A Llama checkpoint's tensors, each checked against its configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairdraw.errors import UserError
from fairdraw.files.weights import HOLDERS, StoredTensor, as_float32
from fairdraw.language.llama import Llama, UnsupportedError


class Stack(NamedTuple):
    """Matrices that read the same `depth` inputs, with the number of outputs of each."""

    depth: int
    heights: dict[str, int]


class Stacks(NamedTuple):
    """A layer's matrices, in the order of their use."""

    heads: Stack
    mixing: Stack
    gates: Stack
    closing: Stack


@dataclass(frozen=True)
class LlamaWeights:
    llama: Llama
    tensors: Mapping[str, StoredTensor]

    def __post_init__(self) -> None:
        if not self.types or any(each.dtype not in HOLDERS for each in self.tensors.values()):
            raise UnsupportedError("the form of its weights")

    @property
    def types(self) -> set[str]:
        return {tensor.dtype for tensor in self.tensors.values() if len(tensor.shape) == 2}

    @property
    def embedding(self) -> Stack:
        return Stack(self.llama.hidden, {"model.embed_tokens": self.llama.vocabulary})

    @property
    def head(self) -> Stack:
        """A tied head has this name for an adapter, and the embedding's weights."""
        return Stack(self.llama.hidden, {"lm_head": self.llama.vocabulary})

    def stacks(self, layer: int) -> Stacks:
        llama, hidden, inner = self.llama, self.llama.hidden, self.llama.inner
        attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
        queries, keys = llama.heads * llama.head_size, llama.key_heads * llama.head_size
        sizes = {"q": queries, "k": keys, "v": keys}
        return Stacks(
            Stack(hidden, {f"{attention}.{x}_proj": size for x, size in sizes.items()}),
            Stack(queries, {f"{attention}.o_proj": hidden}),
            Stack(hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}),
            Stack(inner, {f"{mlp}.down_proj": hidden}),
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The outputs and inputs of each linear layer."""
        layers = (self.stacks(layer) for layer in range(len(self.llama.windows)))
        stacks = [*(stack for layer in layers for stack in layer), self.head]
        return {name: (rows, depth) for depth, heights in stacks for name, rows in heights.items()}

    def matrices(self, stack: Stack) -> list[StoredTensor]:
        return [self._tensor(f"{name}.weight", n, stack.depth) for name, n in stack.heights.items()]

    def biases(self, stack: Stack) -> NDArray[np.float32]:
        """Zeros for matrices that have none."""
        return np.concatenate(
            [
                self._vector(f"{name}.bias", rows)
                if name.rpartition(".")[2].removesuffix("_proj") in self.llama.biased
                else np.zeros(rows, np.float32)
                for name, rows in stack.heights.items()
            ]
        )

    def layer_gains(self, layer: int) -> list[NDArray[np.float32]]:
        """Those of the norms before attention and before the MLP."""
        names = (f"model.layers.{layer}.{x}_layernorm.weight" for x in ("input", "post_attention"))
        return [self._vector(name, self.llama.hidden) for name in names]

    def final_gains(self) -> NDArray[np.float32]:
        return self._vector("model.norm.weight", self.llama.hidden)

    def head_gains(self, layer: int) -> NDArray[np.float32]:
        """Those of queries, which also carry the scores' scale, and then those of keys."""
        size, name = self.llama.head_size, f"model.layers.{layer}.self_attn"
        queries = keys = np.ones(size, np.float32)
        if self.llama.normed_heads:
            queries, keys = (self._vector(f"{name}.{x}_norm.weight", size) for x in "qk")
        return np.concatenate([queries * size**-0.5, keys])

    def _vector(self, name: str, size: int) -> NDArray[np.float32]:
        return as_float32(self._tensor(name, size).read())

    def _tensor(self, name: str, *shape: int) -> StoredTensor:
        if name not in self.tensors:
            raise UnsupportedError(f"weights without {name}")
        if (tensor := self.tensors[name]).shape != shape:
            raise UserError(
                f"{name} in {tensor.path} has the shape {tensor.shape}, and config.json says "
                f"{shape}. Fetch the model again."
            )
        return tensor
