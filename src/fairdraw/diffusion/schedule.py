"""Noise schedules.

A noise level is the σ of y = x₀ + σε. The state of DDPM's forward process is y/√(1 + σ²), so its
ᾱ is 1/(1 + σ²).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from fairdraw.errors import UserError

Levels = NDArray[np.float64]
# One for a whole batch, or one for each example.
Level = TypeVar("Level", float, Tensor)
# A reverse step's: the posterior's β̃, the forward step's β, or what a network puts between them.
Variance = Literal["small", "large", "learned"]

# Stands in for ᾱ = 0, whose σ is infinite. diffusers' multistep schedulers use the same value.
_FAINTEST_SIGNAL = 2.0**-24
_LARGEST_BETA = 0.999


@dataclass(frozen=True, eq=False)
class Schedule:
    """The rising noise levels of time steps 0 to T − 1."""

    sigmas: Levels
    ends_without_signal: bool = False

    @classmethod
    def from_betas(cls, betas: ArrayLike) -> "Schedule":
        return cls.from_signal(np.cumprod(1 - np.asarray(betas), dtype=np.float64))

    @classmethod
    def from_signal(cls, signal: Levels) -> "Schedule":
        """From ᾱ, the share of the variance that is signal."""
        if not (len(signal) > 1 and signal[0] < 1 and signal[-1] >= 0 and all(np.diff(signal) < 0)):
            raise UserError("A noise schedule needs two or more steps, each β between 0 and 1.")
        if silent := bool(signal[-1] == 0):
            signal = np.append(signal[:-1], min(_FAINTEST_SIGNAL, signal[-2] / 4))
        return cls(np.sqrt((1 - signal) / signal), silent)

    @classmethod
    def linear(cls, length: int = 1000) -> "Schedule":
        """Ho et al. (arXiv 2006.11239), with β scaled so that any length ends in noise."""
        betas = np.linspace(0.1 / length, 20 / length, length)
        return cls.from_betas(betas.clip(max=_LARGEST_BETA))

    @classmethod
    def cosine(cls, length: int = 1000) -> "Schedule":
        """Nichol and Dhariwal (arXiv 2102.09672)."""
        signal = np.cos((np.arange(length + 1) / length + 0.008) / 1.008 * np.pi / 2) ** 2
        return cls.from_betas((1 - signal[1:] / signal[:-1]).clip(max=_LARGEST_BETA))

    @classmethod
    def logistic(cls, length: int, median: float, spread: float) -> "Schedule":
        """Quantiles of a logistic law of log σ: uniform time steps mostly train near `median`."""
        quantiles = (np.arange(length) + 0.5) / length
        return cls(median * (quantiles / (1 - quantiles)) ** spread)

    def __len__(self) -> int:
        return len(self.sigmas)

    def time_at(self, sigma: float) -> float:
        """The time step of a noise level; fractional between two steps."""
        return float(np.interp(np.log(sigma), np.log(self.sigmas), np.arange(len(self))))

    def trailing(self, steps: int) -> Levels:
        """The falling levels of `steps` evenly spaced time steps, from the last one."""
        return self.sigmas[np.round(len(self) * np.arange(steps, 0, -1) / steps).astype(int) - 1]

    def busiest_level(self, dimensions: int) -> float:
        """About where samples take shape: at higher noise for larger ones."""
        guess = max(0.5, 2 * (dimensions / 3072) ** 0.25)
        return float(np.clip(guess, *np.quantile(self.sigmas, [0.1, 0.9])))

    def crowded(
        self, steps: int, top: float, centre: float, bottom: float, reach: float = 1.5
    ) -> Levels:
        """Levels that fall from `top` to `bottom`, within the schedule.

        They lie closest within about `reach` of `centre`, in log σ.
        """
        top = min(top, self.sigmas[-1])
        ends = np.array([top, max(min(bottom, top / 2), self.sigmas[0])])
        first, last = np.arcsinh(np.log(ends / centre) / reach)
        return centre * np.exp(reach * np.sinh(np.linspace(first, last, steps)))

    def up_to(self, sigma: float) -> "Schedule":
        """Without the levels above `sigma`. The first stays."""
        return Schedule(self.sigmas[: max(1, int(np.searchsorted(self.sigmas, sigma, "right")))])

    def levels(self, times: Tensor, like: Tensor) -> Tensor:
        """σ at N time steps, whole or not, shaped to multiply the N examples of `like`."""
        logs = np.interp(times.numpy(force=True), np.arange(len(self)), np.log(self.sigmas))
        return torch.from_numpy(np.exp(logs)).reshape(-1, *[1] * (like.ndim - 1)).to(like)

    def add_noise(self, clean: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        """The forward process at `times`: √ᾱ x₀ + √(1 − ᾱ) ε."""
        sigma = self.levels(times, clean)
        return (clean + sigma * noise) * (1 + sigma**2).rsqrt()

    def walk(self, clean: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        """One path of the forward process, a time step at a time: √(1 − β) x + √β ε."""
        state, signal = clean, np.append(1, 1 / (1 + self.sigmas**2))
        for kept in (signal[1:] / signal[:-1]).tolist():
            noise = torch.randn(clean.shape, generator=generator, dtype=clean.dtype)
            yield (state := kept**0.5 * state + (1 - kept) ** 0.5 * noise)


def reverse_variances(now: Level, then: Level) -> tuple[Level, Level]:
    """β̃ and β of the step from level `now` down to `then`, in the units of y."""
    return then**2 * (1 - (then / now) ** 2), (now**2 - then**2) * (1 + then**2) / (1 + now**2)
