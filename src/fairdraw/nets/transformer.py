"""The transformer of all models of tokens: text, a target given its source, or a grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.nets.products import Linear

# Stands for a token that is not known, and pads a source.
MASK = -1
_HEAD_WIDTH = 32
_UNSEEN = -1e4


@dataclass(frozen=True)
class TransformerConfig:
    """`shape` is the greatest length, or a grid's rows and columns.

    `sources` counts the tokens of a source's vocabulary. One more than `classes` means no class.
    """

    vocabulary: int
    shape: Sequence[int]
    width: int
    layers: int
    classes: int = 0
    sources: int = 0
    source_length: int = 0


class Context(NamedTuple):
    """Each row's length, its class or its padded source, and what `read` made of that source."""

    lengths: Tensor
    condition: Tensor
    memory: Tensor | None = None


def within(lengths: Tensor, size: int) -> Tensor:
    """N × `size`, true where a row is not padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def _normalised(hidden: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:])


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16:  # the fused kernel takes five times as long
        return bias.add(query @ key.mT, alpha=_HEAD_WIDTH**-0.5).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value, bias)


class _Block(nn.Module):
    """Attention, then a feed-forward layer that sees a token's neighbours through a convolution.

    A short run would otherwise spend most of its time learning to attend to them.
    """

    def __init__(self, width: int, on_grid: bool) -> None:
        super().__init__()
        self.query, self.keys = Linear(width, width), Linear(width, 2 * width)
        self.mixing = Linear(width, width)
        reach = (1, 1) if on_grid else (0, 2)
        sides = 2 * reach[0] + 1, 2 * reach[1] + 1
        self.neighbours = nn.Conv2d(width, width, sides, padding=reach, groups=width, bias=False)
        self.inner, self.outer = Linear(width, 3 * width), Linear(3 * width, width)
        nn.init.zeros_(self.mixing.weight)
        with torch.no_grad():
            self.neighbours.weight[:, 0, reach[0], reach[1]] += 1

    def forward(
        self, hidden: Tensor, bias: Tensor, rows: int, present: Tensor | None, memory: Tensor | None
    ) -> Tensor:
        normal = _normalised(hidden)
        seen = normal if memory is None else torch.cat([memory, normal], 1)
        query = self.query(normal).unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2)
        key, value = self.keys(seen).unflatten(2, (2, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        hidden = hidden + self.mixing(_attend(query, key, value, bias).transpose(1, 2).flatten(2))
        normal = (
            _normalised(hidden) if present is None else _normalised(hidden) * present[..., None]
        )
        near = self.neighbours(normal.unflatten(1, (rows, -1)).permute(0, 3, 1, 2))
        return hidden + self.outer(
            functional.gelu(self.inner(near.permute(0, 2, 3, 1).flatten(1, 2)))
        )


class Stack(nn.Module):
    """Each head prefers near tokens by a slope of its own (Press et al., arXiv 2108.12409)."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        on_grid = len(config.shape) == 2
        self.rows = config.shape[0] if on_grid else 1
        self.blocks = nn.ModuleList(_Block(config.width, on_grid) for _ in range(config.layers))

    def forward(
        self,
        hidden: Tensor,
        distances: Tensor,
        visible: Tensor | None = None,
        memory: Tensor | None = None,
    ) -> Tensor:
        """`distances` (N×L×K) and `visible` (N×K) are of the keys: the memory's, then its own."""
        kind, heads = hidden.device.type, hidden.shape[2] // _HEAD_WIDTH
        if torch.is_autocast_enabled(kind):
            hidden = hidden.to(torch.get_autocast_dtype(kind))
        slopes = torch.logspace(0, -6, heads, 2, device=hidden.device)
        bias, present = distances[:, None] * -slopes[:, None, None], None
        if visible is not None:
            bias = bias + _UNSEEN * ~visible[:, None, None]
            present = visible[:, -hidden.shape[1] :]
        bias = bias.to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, bias, self.rows, present, memory)
        return _normalised(hidden)


class _Places(nn.Module):
    """How far a token is from either end of its row."""

    def __init__(self, longest: int, width: int) -> None:
        super().__init__()
        self.before, self.after = nn.Embedding(longest, width), nn.Embedding(longest, width)
        for table in self.children():
            nn.init.normal_(table.weight, std=0.3)  # type: ignore[arg-type]

    def forward(self, lengths: Tensor, size: int) -> Tensor:
        places = torch.arange(size, device=lengths.device)
        return self.before(places) + self.after((lengths[:, None] - 1 - places).clamp(min=0))


class _Reader(nn.Module):
    """Encodes a source, and predicts its target's length."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.sources + 1, config.width)
        self.places, self.stack = _Places(config.source_length, config.width), Stack(config)
        self.lengths = nn.Embedding(2 + config.shape[0], config.width)
        nn.init.zeros_(self.lengths.weight)

    def forward(self, sources: Tensor) -> Tensor:
        present, size = sources != MASK, sources.shape[1]
        places = torch.arange(size, device=sources.device)
        inputs = self.tokens(sources + 1) + self.places(present.sum(1), size)
        return self.stack(inputs, (places[:, None] - places).abs()[None], present)

    def length_law(self, sources: Tensor, memory: Tensor) -> Tensor:
        """A Laplace law about a sum over the source's tokens, with a free term for each length."""
        present = (sources != MASK)[..., None]
        count, total = present.sum(1), (memory.float() * present).sum(1)
        with torch.autocast(sources.device.type, enabled=False):
            means = (total / count) @ self.lengths.weight.T / memory.shape[2] ** 0.5
        ratio, sharpness, free = means[:, :1], means[:, 1:2], means[:, 2:]
        gaps = torch.arange(1, free.shape[1] + 1, device=free.device) - count * (1 + ratio)
        return (free - gaps.abs() * sharpness.clamp(-10, 5).exp() / count.sqrt()).log_softmax(1)


class Transformer(nn.Module):
    """From a vector for each position to logits. Subclasses say what those vectors are."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width, size = config, config.width, math.prod(config.shape)
        self.reader = _Reader(config) if config.sources else None
        # Text is cut anywhere, so only distances mean anything in it.
        self.places = _Places(size, width) if config.sources or len(config.shape) == 2 else None
        self.classes = nn.Embedding(config.classes + 1, width) if config.classes else None
        self.stack = Stack(config)
        self.exit = nn.Embedding(config.vocabulary, width + 1)  # as a table, it is spared Muon

    def read(self, lengths: Tensor, condition: Tensor) -> Context:
        return Context(lengths, condition, self.reader(condition) if self.reader else None)

    def states(self, inputs: Tensor, context: Context) -> Tensor:
        (lengths, condition, memory), size = context, inputs.shape[1]
        if self.places:
            inputs = inputs + self.places(lengths, size)
        if self.classes:
            inputs = inputs + self.classes(condition)[:, None]
        places = torch.arange(size, device=inputs.device, dtype=torch.float32)
        if memory is None:
            columns = size // self.stack.rows
            spots = torch.stack([places // columns, places % columns], 1)
            return self.stack(inputs, (spots[:, None] - spots).abs().sum(2)[None])
        # A target is stretched over its source, as the two mostly run in the same order.
        known = condition != MASK
        own = (places + 0.5) * (known.sum(1) / lengths)[:, None]
        theirs = torch.arange(known.shape[1], device=own.device).expand(len(own), -1) + 0.5
        distances = (own[..., None] - torch.cat([theirs, own], 1)[:, None]).abs()
        return self.stack(inputs, distances, torch.cat([known, within(lengths, size)], 1), memory)

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(states, self.exit.weight[:, 1:], self.exit.weight[:, 0]).float()
