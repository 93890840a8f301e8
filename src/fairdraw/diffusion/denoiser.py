"""Denoisers: from a noisy batch y = x₀ + σε, estimates of x₀ and ε."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fairdraw.diffusion.schedule import Level, Schedule

# What a network predicts: in diffusers' words ε, √ᾱ ε − √(1 − ᾱ) x₀ or x₀; or a flow's ε − x₀.
Target = Literal["epsilon", "v_prediction", "sample", "flow"]


def input_scale(target: Target, sigma: Level) -> Level:
    """y times this is DDPM's state, or a flow's (1 − t) x₀ + t ε with σ = t/(1 − t)."""
    return 1 / (1 + sigma) if target == "flow" else (1 + sigma**2) ** -0.5


def wanted_output(target: Target, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    if target == "v_prediction":
        return input_scale(target, sigma) * (noise - sigma * clean)
    return noise - clean if target == "flow" else noise if target == "epsilon" else clean


class Prediction(NamedTuple):
    """Estimates that agree with each other: `clean` + σ·`noise` is the noisy input.

    `spread` is a learned variance's place between log β̃, at 0, and log β, at 1.
    """

    clean: Tensor
    noise: Tensor
    spread: Tensor | None = None

    @classmethod
    def from_clean(
        cls, clean: Tensor, noisy: Tensor, sigma: Level, spread: Tensor | None = None
    ) -> "Prediction":
        return cls(clean, (noisy - clean) / sigma, spread)

    @classmethod
    def from_noise(cls, noise: Tensor, noisy: Tensor, sigma: Level) -> "Prediction":
        return cls(noisy - sigma * noise, noise)

    @classmethod
    def from_score(cls, score: Tensor, noisy: Tensor, sigma: Level) -> "Prediction":
        return cls.from_noise(-sigma * score, noisy, sigma)

    @classmethod
    def from_output(
        cls, target: Target, output: Tensor, noisy: Tensor, sigma: Level
    ) -> "Prediction":
        """A network's output may have as many channels again, for the variance."""
        output, *more = output.to(noisy.dtype).split(noisy.shape[1], 1)
        scale, spread = input_scale(target, sigma), (more[0] + 1) / 2 if more else None
        if target == "epsilon":
            return cls.from_noise(output, noisy, sigma)._replace(spread=spread)
        if target == "sample":
            return cls.from_clean(output, noisy, sigma, spread)
        if target == "flow":
            return cls(scale * (noisy - sigma * output), scale * (noisy + output), spread)
        state = noisy * scale
        return cls(scale * (state - sigma * output), scale * (sigma * state + output), spread)

    def score(self, sigma: float) -> Tensor:
        """The gradient of the log density of y, by Tweedie's formula."""
        return -self.noise / sigma


# (noisy batch, σ, a condition for each example or None) → prediction
Denoiser = Callable[[Tensor, float, Tensor | None], Prediction]


@dataclass(frozen=True)
class NetworkDenoiser:
    """A network of (scaled state, time step, condition) as a denoiser."""

    network: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    schedule: Schedule
    target: Target

    def __call__(self, noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        return self.at(noisy, sigma, noisy.new_tensor([self.schedule.time_at(sigma)]), condition)

    def at(
        self, noisy: Tensor, sigma: Level, times: Tensor, condition: Tensor | None
    ) -> Prediction:
        output = self.network(noisy * input_scale(self.target, sigma), times, condition)
        return Prediction.from_output(self.target, output, noisy, sigma)


def guided(denoiser: Denoiser, scale: float, no_class: int) -> Denoiser:
    """Classifier-free guidance (Ho and Salimans, arXiv 2207.12598); a scale of 1 is none."""

    def denoise(noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        assert condition is not None
        conditions = torch.cat([torch.full_like(condition, no_class), condition])
        both = denoiser(torch.cat([noisy, noisy]), sigma, conditions)
        count = len(noisy)
        clean, noise = (each[:count].lerp(each[count:], scale) for each in both[:2])
        return Prediction(clean, noise, None if both.spread is None else both.spread[count:])

    return denoiser if scale == 1 else denoise


def clipped(denoiser: Denoiser, above: float = 0) -> Denoiser:
    """Past level `above`, hold the clean estimate in [−1, 1] and recompute the noise from it."""

    def denoise(noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        seen = denoiser(noisy, sigma, condition)
        if sigma <= above:
            return seen
        return Prediction.from_clean(seen.clean.clamp(-1, 1), noisy, sigma, seen.spread)

    return denoise


@dataclass(frozen=True)
class TwoPeaks:
    """The exact denoiser of ½N(−`peak`, `variance`) + ½N(`peak`, `variance`) in each coordinate."""

    peak: float = 2.0
    variance: float = 0.25

    def __call__(self, noisy: Tensor, sigma: float, condition: Tensor | None = None) -> Prediction:
        total = self.variance + sigma**2
        centre = self.peak * torch.tanh(self.peak * noisy / total)
        offset = (noisy - centre) / total
        return Prediction(centre + self.variance * offset, sigma * offset)
