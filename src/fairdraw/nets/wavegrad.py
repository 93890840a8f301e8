"""The WaveGrad network (Chen et al., arXiv 2009.00713)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.nets.embedding import TimeEmbedding, sinusoids

_WAVES = 64


@dataclass(frozen=True)
class WaveGradConfig:
    """`factors` multiply to the hop. `widths`, one more, go from frames to samples."""

    bands: int
    factors: Sequence[int]
    widths: Sequence[int]

    @property
    def hop(self) -> int:
        return math.prod(self.factors)


def _conv(inputs: int, outputs: int, size: int = 3, dilation: int = 1) -> nn.Conv2d:
    """Sound is an image of one row, as only 2-D convolutions have PyTorch's fast layout."""
    return nn.Conv2d(
        inputs, outputs, (1, size), padding=(0, size // 2 * dilation), dilation=dilation
    )


def _act(hidden: Tensor) -> Tensor:
    return functional.leaky_relu(hidden, 0.2)


class _Down(nn.Module):
    def __init__(self, inputs: int, width: int, factor: int) -> None:
        super().__init__()
        self.merge = nn.Conv2d(inputs, width, (1, factor), (1, factor))
        self.inner, self.outer = _conv(width, width), _conv(width, width, dilation=3)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.merge(hidden)
        return hidden + self.outer(_act(self.inner(_act(hidden))))


class _Up(nn.Module):
    """Upsamples the spectrogram's features, scaled and shifted by the noisy sound's (FiLM)."""

    def __init__(self, inputs: int, width: int, factor: int, context: int) -> None:
        super().__init__()
        self.split = nn.ConvTranspose2d(inputs, width, (1, factor), (1, factor))
        self.level, self.film = nn.Linear(context, width), _conv(width, 2 * width, 1)
        self.inner, self.outer = _conv(width, width), _conv(width, width, dilation=3)

    def forward(self, hidden: Tensor, heard: Tensor, context: Tensor) -> Tensor:
        scale, shift = self.film(_act(heard + self.level(context)[..., None, None])).chunk(2, 1)
        hidden = shift.addcmul(self.split(hidden), 1 + scale)
        return hidden + self.outer(_act(self.inner(_act(hidden))))


class WaveGrad(nn.Module):
    """(N×1×L samples, N times or one for all, N × bands × L/hop log mel) → N×1×L."""

    def __init__(self, config: WaveGradConfig) -> None:
        super().__init__()
        self.config, widths = config, config.widths
        levels = list(zip(widths, widths[1:], config.factors, strict=False))
        self.time_embedding = TimeEmbedding(_WAVES, widths[0])
        self.entry, self.spectrum = _conv(1, widths[-1], 5), _conv(config.bands, widths[0])
        self.downs = nn.ModuleList(_Down(fine, coarse, n) for coarse, fine, n in levels[::-1])
        self.ups = nn.ModuleList(_Up(coarse, fine, n, widths[0]) for coarse, fine, n in levels)
        self.exit = _conv(widths[-1], 1)

    def forward(self, sound: Tensor, times: Tensor, mel: Tensor) -> Tensor:
        context = functional.silu(self.time_embedding(sinusoids(times, _WAVES)))
        heard = [self.entry(sound[:, :, None]).contiguous(memory_format=torch.channels_last)]
        for down in self.downs:
            heard.append(down(heard[-1]))
        # Log mel magnitudes lie between about −11 and 1.
        features = ((mel[:, :, None] + 5) / 3).contiguous(memory_format=torch.channels_last)
        hidden = self.spectrum(features) + heard.pop() + context[..., None, None]
        for up in self.ups:
            hidden = up(hidden, heard.pop(), context)
        return self.exit(_act(hidden))[:, :, 0]
