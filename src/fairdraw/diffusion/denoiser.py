"""Denoisers: from a noisy batch y = x₀ + σε, estimates of x₀ and ε."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fairdraw.diffusion.schedule import Schedule

# What a network predicts, in diffusers' words: ε, √ᾱ ε − √(1 − ᾱ) x₀, or x₀.
Target = Literal["epsilon", "v_prediction", "sample"]


class Prediction(NamedTuple):
    """Estimates that agree with each other: `clean` + σ·`noise` is the noisy input."""

    clean: Tensor
    noise: Tensor

    @classmethod
    def from_clean(cls, clean: Tensor, noisy: Tensor, sigma: float) -> "Prediction":
        return cls(clean, (noisy - clean) / sigma)


# (noisy batch, σ, a condition for each example or None) → prediction
Denoiser = Callable[[Tensor, float, Tensor | None], Prediction]


@dataclass(frozen=True)
class NetworkDenoiser:
    """A network of (DDPM state, time step, condition) as a denoiser."""

    network: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    schedule: Schedule
    target: Target

    def __call__(self, noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        signal = 1 / math.hypot(1, sigma)
        state, time = noisy * signal, noisy.new_tensor([self.schedule.time_at(sigma)])
        output = self.network(state, time, condition).to(noisy.dtype)
        if self.target == "epsilon":
            return Prediction(noisy - sigma * output, output)
        if self.target == "sample":
            return Prediction.from_clean(output, noisy, sigma)
        return Prediction(signal * (state - sigma * output), signal * (sigma * state + output))


def guided(denoiser: Denoiser, scale: float, no_class: int) -> Denoiser:
    """Classifier-free guidance (Ho and Salimans, arXiv 2207.12598); a scale of 1 is none."""

    def denoise(noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        assert condition is not None
        conditions = torch.cat([torch.full_like(condition, no_class), condition])
        both = denoiser(torch.cat([noisy, noisy]), sigma, conditions)
        count = len(noisy)
        return Prediction(*(each[:count].lerp(each[count:], scale) for each in both))

    return denoiser if scale == 1 else denoise


def clipped(denoiser: Denoiser, above: float = 0) -> Denoiser:
    """Past level `above`, hold the clean estimate in [−1, 1] and recompute the noise from it."""

    def denoise(noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        seen = denoiser(noisy, sigma, condition)
        return (
            Prediction.from_clean(seen.clean.clamp(-1, 1), noisy, sigma) if sigma > above else seen
        )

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
