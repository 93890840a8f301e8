"""The Llama decoder with a backward pass of its own, which keeps few activations."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from fairdraw.language.llama import UnsupportedError
from fairdraw.language.llama_weights import LlamaWeights
from fairdraw.language.matrices import read_matrix
from fairdraw.language.tuning.cpu import attention, rows
from fairdraw.language.tuning.cpu.projections import Projection, multiply
from fairdraw.language.tuning.scorer import KEPT_SHARE, LOGITS_AT_ONCE, Scorer
from fairdraw.language.tuning.trees import Indices, Tree
from fairdraw.nets.cpu.process import match_threads
from fairdraw.nets.cpu.simd import LANES, Floats

Gradients = dict[Tensor, Tensor]

_FEWEST_WEIGHTS = 300_000_000


def _call(kernel: Callable[..., None], *arguments: Any) -> Tensor:
    """Run a kernel on tensors, and return the last of them."""

    def held(tensor: Tensor) -> Any:
        return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()

    kernel(*(held(each) if isinstance(each, Tensor) else each for each in arguments))
    return arguments[-1]


def _padded(indices: Indices) -> Indices:
    """To whole blocks of lanes. Fewer shapes also spare oneDNN code to generate and to keep."""
    return np.pad(indices, (0, -len(indices) % LANES))


class _Text(NamedTuple):
    turns: Floats
    sight: tuple[Any, ...]


class _Kept(NamedTuple):
    """What a layer's backward pass needs beside its input, and uses up."""

    heads: Tensor
    mixed: Tensor
    middle: Tensor
    both: Tensor
    lows: tuple[Tensor, ...]


class _Norm(NamedTuple):
    gains: Floats
    epsilon: float
    dtype: torch.dtype

    def forward(self, state: Tensor) -> Tensor:
        out = torch.empty_like(state, dtype=self.dtype)
        return _call(rows.normalise, state, self.gains, self.epsilon, out)

    def backward(self, state: Tensor, gradient: Tensor, total: Tensor) -> Tensor:
        """Add to the residual stream's gradient, `total`. Returns it in the type of products."""
        _call(rows.normalise_backward, state, self.gains, self.epsilon, gradient, total)
        return gradient


class _Layer:
    def __init__(
        self, stored: LlamaWeights, index: int, dtype: torch.dtype, module: nn.Module
    ) -> None:
        self._llama = llama = stored.llama
        self.projections = [Projection(stored, x, dtype, module) for x in stored.stacks(index)]
        self._norms = [_Norm(gains, llama.epsilon, dtype) for gains in stored.layer_gains(index)]
        self._head_gains, self._window = stored.head_gains(index), llama.windows[index]
        self._head_epsilon = llama.epsilon if llama.normed_heads else -1.0

    def _rotate(self, heads: Tensor, text: _Text) -> Tensor:
        llama = self._llama
        out = torch.empty(llama.heads + 2 * llama.key_heads, len(heads), llama.head_size)
        settings = self._head_gains, text.turns, llama.heads, self._head_epsilon
        return _call(rows.rotate, heads, *settings, out)

    def _gate(self, both: Tensor) -> Tensor:
        return _call(rows.gate, both, both.new_empty(len(both), self._llama.inner))

    def forward(self, state: Tensor, text: _Text) -> tuple[Tensor, _Kept]:
        llama, (to_heads, mixing, gates, closing) = self._llama, self.projections
        heads, first = to_heads.forward(self._norms[0].forward(state))
        mixed = heads.new_empty(len(heads), llama.heads * llama.head_size)
        _call(attention.attend, self._rotate(heads, text), *text.sight, self._window, mixed)
        update, second = mixing.forward(mixed)
        middle = _call(rows.add, state, update, torch.empty_like(state))
        both, third = gates.forward(self._norms[1].forward(middle))
        update, fourth = closing.forward(self._gate(both))
        out = _call(rows.add, middle, update, torch.empty_like(state))
        return out, _Kept(heads, mixed, middle, both, (first, second, third, fourth))

    def backward(
        self,
        state: Tensor,
        text: _Text,
        kept: _Kept,
        gradient: Tensor,
        total: Tensor,
        found: Gradients,
    ) -> Tensor:
        """`total` is the residual stream's gradient, and `gradient` the same for products."""
        llama, (to_heads, mixing, gates, closing) = self._llama, self.projections
        (heads, mixed, middle, both, lows), (before, after) = kept, self._norms
        gradient = closing.backward(self._gate(both), lows[3], gradient, found)
        _call(rows.gate_backward, both, gradient)
        gradient = gates.backward(after.forward(middle), lows[2], both, found)
        gradient = mixing.backward(mixed, lows[1], after.backward(middle, gradient, total), found)
        rotated = self._rotate(heads, text)
        parts = torch.empty(3, llama.heads, *rotated.shape[1:])
        _call(attention.attend_backward, rotated, *text.sight, self._window, gradient, parts)
        _call(rows.rotate_backward, heads, self._head_gains, text.turns, self._head_epsilon, parts)
        gradient = to_heads.backward(before.forward(state), lows[0], heads, found)
        return before.backward(state, gradient, total)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scorer: "CpuScorer", tree: Tree, *factors: Tensor) -> Tensor:
        scores, ctx.pull_back = scorer.run(tree, keep=True)
        ctx.factors = factors
        return scores

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = ctx.pull_back(gradient)
        return None, None, *(found[factor] for factor in ctx.factors)


class CpuScorer(Scorer):
    """Products are in `dtype`. The residual stream, attention and softmax are in float32."""

    def __init__(self, stored: LlamaWeights, dtype: torch.dtype) -> None:
        super().__init__()
        self._llama, self._dtype = (llama := stored.llama), dtype
        if llama.hidden % LANES or llama.inner % LANES or llama.head_size % (2 * LANES):
            raise UnsupportedError("its layers' widths")
        # Empty layers under transformers' names hold the adapters.
        self.module, self.shapes = nn.Module(), stored.shapes()
        paths = (accumulate(name.split("."), "{}.{}".format) for name in self.shapes)
        for path in dict.fromkeys(each for own in paths for each in own):
            self.module.set_submodule(path, nn.Module())
        self._embedding = self._head = read_matrix(stored, stored.embedding, dtype, LANES)
        if not llama.tied:
            self._head = read_matrix(stored, stored.head, dtype, LANES)
        self._layers = [_Layer(stored, i, dtype, self.module) for i in range(len(llama.windows))]
        # A small model gets the room for a usual pass.
        size = max(_FEWEST_WEIGHTS, sum(each.size for each in stored.tensors.values()))
        self.room = KEPT_SHARE * size * dtype.itemsize
        self._norm = _Norm(stored.final_gains(), llama.epsilon, dtype)

    def predict(self, tree: Tree) -> Tensor:
        if torch.is_grad_enabled():
            return _Pass.apply(self, tree, *self.parameters())
        return self.run(tree, keep=False)[0]

    def run(self, tree: Tree, keep: bool) -> tuple[Tensor, Callable[[Tensor], Gradients]]:
        """The scores and, with `keep`, a function from their gradient to the adapters'."""
        match_threads()
        text = _Text(self._llama.turns(_padded(tree.positions)), attention.sight(tree))
        state, room = self._embedding[_padded(tree.tokens)].float(), self.room
        trail: list[tuple[_Layer, Tensor, _Kept | None]] = []
        for layer in self._layers:
            for projection in layer.projections:
                projection.refresh()
            before, (state, kept) = state, layer.forward(state, text)
            room -= sum(tensor.nbytes for tensor in kept[:-1])
            if keep:
                trail.append((layer, before, kept if room > 0 else None))
        sources, targets = (torch.from_numpy(_padded(x)) for x in (tree.sources, tree.targets))
        scores, slopes = self._score(self._norm.forward(state)[sources], targets, keep)
        count = len(tree.targets)

        def pull_back(weights: Tensor) -> Gradients:
            total, found = torch.zeros_like(state), Gradients()
            gradient = total.index_add(
                0, sources[:count], torch.cat(slopes)[:count] * weights[:, None]
            )
            gradient = self._norm.backward(state, gradient.to(self._dtype), total)
            while trail:
                layer, before, kept = trail.pop()
                kept = kept or layer.forward(before, text)[1]
                gradient = layer.backward(before, text, kept, gradient, total, found)
            return found

        return scores[:count], pull_back

    def _score(self, states: Tensor, targets: Tensor, keep: bool) -> tuple[Tensor, list[Tensor]]:
        """Each score's slope in its state is found at once, so that no logits are kept."""
        scores, slopes = torch.empty(len(states)), []
        size = max(128, LOGITS_AT_ONCE // len(self._head) // LANES * LANES)
        for part, wanted, out in zip(
            *(x.split(size) for x in (states, targets, scores)), strict=True
        ):
            logits = multiply(part, self._head)
            logits[:, self._llama.vocabulary :] = -torch.inf
            _call(rows.score, logits, wanted, out)
            if keep:
                slopes.append(multiply(logits, self._head.T))
        return scores, slopes
