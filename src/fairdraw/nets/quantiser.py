"""An autoencoder whose codes are tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fairdraw.nets.autoencoder import AutoencoderConfig, image_decoder, image_encoder


@dataclass(frozen=True)
class QuantiserConfig:
    """As for an autoencoder. A code's coordinate i takes one of `levels[i]` values."""

    shape: Sequence[int]
    widths: Sequence[int]
    levels: Sequence[int]


class Quantiser(nn.Module):
    """Vector quantisation to the nearest point of a fixed grid (Mentzer et al., arXiv 2309.15505).

    A learned codebook leaves codes dead wherever the encoder moves away. Here the encoder can only
    gain by spreading over the grid.
    """

    def __init__(self, config: QuantiserConfig) -> None:
        super().__init__()
        self.config, self.size = config, math.prod(config.levels)
        form = AutoencoderConfig(config.shape, config.widths, len(config.levels), flat=False)
        self.grid = form.grid
        self.encoder, self.decoder = image_encoder(form, form.latent), image_decoder(form)

    def _levels(self, like: Tensor) -> Tensor:
        # Filled in place, as a CUDA graph cannot copy from the host.
        return torch.stack([torch.full((1, 1), n, device=like.device) for n in self.config.levels])

    def _coordinates(self, images: Tensor) -> Tensor:
        """Each between 0 and its number of levels."""
        codes = self.encoder(images.to(memory_format=torch.channels_last))
        return (2 * codes.float()).sigmoid().clamp(max=0.9999) * self._levels(images)

    def _draw(self, cells: Tensor) -> Tensor:
        codes = (cells + 0.5) * 4 / self._levels(cells) - 2
        return self.decoder(codes.to(memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        """The images after a round trip. Gradients pass straight through the rounding."""
        exact = self._coordinates(images)
        return self._draw(exact + (exact.floor() - exact).detach())

    def encode(self, images: Tensor) -> Tensor:
        """N × (rows × columns) tokens."""
        levels = self._levels(images)
        return (self._coordinates(images).long() * (levels.cumprod(0) // levels)).sum(1).flatten(1)

    def decode(self, tokens: Tensor) -> Tensor:
        levels = self._levels(tokens)
        return self._draw(tokens.view(-1, 1, *self.grid) // (levels.cumprod(0) // levels) % levels)
