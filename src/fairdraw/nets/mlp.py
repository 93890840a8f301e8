"""A residual network for vectors."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional

from fairdraw.nets.embedding import CaptionEmbedding, TimeEmbedding, sinusoids
from fairdraw.nets.products import Linear

WAVES = 64


@dataclass(frozen=True)
class MLPConfig:
    dimensions: int
    width: int
    layers: int
    num_class_embeds: int | None = None
    caption_width: int | None = None
    # 2 adds a learned variance.
    outputs: int = 1


class _Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.inner, self.context, self.outer = (Linear(width, width, True) for _ in range(3))

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        inner = self.inner(self.norm(hidden)) + self.context(context)
        return hidden + self.outer(functional.silu(inner))


class MLP(nn.Module):
    """(N×D vectors, N times or one for all, N classes or captions or None) → N×D."""

    def __init__(self, config: MLPConfig) -> None:
        super().__init__()
        self.config = config
        self.time_embedding = TimeEmbedding(WAVES, config.width)
        if config.num_class_embeds:
            self.class_embedding = nn.Embedding(config.num_class_embeds, config.width)
        if config.caption_width:
            self.caption_embedding = CaptionEmbedding(config.caption_width, config.width)
        self.entry = nn.Linear(config.dimensions, config.width)
        self.layers = nn.ModuleList(_Layer(config.width) for _ in range(config.layers))
        self.exit = nn.Linear(config.width, config.outputs * config.dimensions)
        # A direct path: the hidden layers may be too narrow to carry every coordinate's noise.
        self.gain = nn.Linear(config.width, config.dimensions)

    def forward(self, vectors: Tensor, times: Tensor, condition: Tensor | None = None) -> Tensor:
        context = self.time_embedding(sinusoids(times, WAVES))
        if condition is not None:
            embed = self.caption_embedding if self.config.caption_width else self.class_embedding
            context = context + embed(condition)
        context = functional.silu(context)
        hidden = self.entry(vectors)
        for layer in self.layers:
            hidden = layer(hidden, context)
        direct = self.gain(context) * vectors
        return self.exit(hidden) + functional.pad(
            direct, (0, self.exit.out_features - direct.shape[1])
        )
