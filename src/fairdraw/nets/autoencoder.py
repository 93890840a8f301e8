"""The networks of a variational autoencoder (Kingma and Welling, arXiv 1312.6114)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.nets.layers import Conv3x3

_FIRST_LOG_SCALE = -2.0
# A lone parameter learns too slowly at the rate of the others.
_SCALE_SPEED = 10


@dataclass(frozen=True)
class AutoencoderConfig:
    """For data of `shape`. Images are halved between `widths`.

    With `flat`, a code is a vector of `latent` numbers. Otherwise it is a smaller image with so
    many channels, and the networks take images of any size.
    """

    shape: Sequence[int]
    widths: Sequence[int]
    latent: int
    flat: bool

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(side >> len(self.widths) - 1 for side in self.shape[1:])

    @property
    def code_shape(self) -> tuple[int, ...]:
        return (self.latent,) if self.flat else (self.latent, *self.grid)


class _Residual(nn.Module):
    """Without normalisation, whose statistics would differ between a crop and a whole image."""

    def __init__(self, width: int, of_images: bool) -> None:
        super().__init__()
        layer = Conv3x3 if of_images else nn.Linear
        self.inner, self.outer = layer(width, width), layer(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.outer(functional.silu(self.inner(functional.silu(hidden))))


def _for_vectors(inputs: int, widths: Sequence[int], outputs: int) -> nn.Sequential:
    middle = (_Residual(widths[0], False) for _ in widths)
    return nn.Sequential(nn.Linear(inputs, widths[0]), *middle, nn.Linear(widths[0], outputs))


def image_encoder(config: AutoencoderConfig, codes: int) -> nn.Sequential:
    widths = config.widths
    layers: list[nn.Module] = [nn.Conv2d(config.shape[0], widths[0], 3, padding=1), nn.SiLU()]
    for above, below in pairwise(widths):
        layers += [nn.Conv2d(above, below, 3, stride=2, padding=1), _Residual(below, True)]
    if not config.flat:
        return nn.Sequential(*layers, nn.Conv2d(widths[-1], codes, 1))
    tail = _for_vectors(widths[-1] * math.prod(config.grid), [4 * widths[-1]], codes)
    return nn.Sequential(*layers, nn.Flatten(), tail)


def image_decoder(config: AutoencoderConfig) -> nn.Sequential:
    widths, layers = config.widths[::-1], list[nn.Module]()
    if config.flat:
        head = _for_vectors(config.latent, [4 * widths[0]], widths[0] * math.prod(config.grid))
        layers += [head, nn.Unflatten(1, (widths[0], *config.grid))]
    else:
        layers.append(nn.Conv2d(config.latent, widths[0], 3, padding=1))
    for below, above in pairwise(widths):
        layers += [_Residual(below, True), Conv3x3(below, 4 * above), nn.PixelShuffle(2)]
    last = nn.Conv2d(widths[-1], (1 + config.flat) * config.shape[0], 3, padding=1)
    return nn.Sequential(*layers, nn.SiLU(), last)


class Autoencoder(nn.Module):
    """Both directions give a mean and a log scale."""

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.config, (channels, *sides) = config, config.shape
        if sides:
            self.encoder = image_encoder(config, 2 * config.latent)
            self.decoder = image_decoder(config)
        else:
            self.encoder = _for_vectors(channels, config.widths, 2 * config.latent)
            self.decoder = _for_vectors(config.latent, config.widths, 2 * channels)
        self.log_scale = nn.Parameter(torch.zeros(channels, *[1] * len(sides)))

    def encode(self, data: Tensor) -> tuple[Tensor, Tensor]:
        layout = torch.channels_last if data.ndim == 4 else torch.contiguous_format
        mean, log_scale = self.encoder(data.to(memory_format=layout)).chunk(2, 1)
        return mean, log_scale.clamp(-10, 3)

    def decode(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """With one scale for all pixels, a code is spent on the mean, which is what is shown."""
        mean, *own = self.decoder(codes).split(len(self.log_scale), 1)
        return mean, (_FIRST_LOG_SCALE + _SCALE_SPEED * self.log_scale + sum(own)).clamp(-8, 3)


class LatentNetwork(nn.Module):
    """An autoencoder with a denoising network for its codes, its `prior`.

    Without one the codes are standard normal, and their exact v-prediction is 0.
    """

    def __init__(self, autoencoder: Autoencoder, prior: nn.Module | None) -> None:
        super().__init__()
        self.autoencoder, self.prior = autoencoder.requires_grad_(prior is None), prior

    def forward(self, codes: Tensor, times: Tensor, condition: Tensor | None = None) -> Tensor:
        return self.prior(codes, times, condition) if self.prior else torch.zeros_like(codes)
