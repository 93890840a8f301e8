"""Minus log-likelihoods and their bounds, in nats for each example, of a model's own tensors."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion import bounds
from fairdraw.diffusion.denoiser import Denoiser
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.schedule import Variance
from fairdraw.nets.autoencoder import Autoencoder

# Past this level the state is all but standard normal, and noise predictors grow wild.
_HIGHEST_ODE_LEVEL = 80
ODE_STEP = 0.6


def total(values: Tensor) -> np.ndarray:
    return values.flatten(1).double().sum(1).numpy(force=True)


def time_chances(model: Model) -> np.ndarray:
    """How often to try each time step from 1: about as its share of the bound is in images."""
    sigmas = model.schedule.sigmas
    gains = (sigmas[:-1] ** -2 - sigmas[1:] ** -2) / (sigmas[1:] ** -2 + 4)
    return 0.95 * gains / gains.sum() + 0.05 / len(gains)


@torch.no_grad()
def step_costs(
    model: Model, clean: Tensor, times: Tensor, noise: Tensor, condition: Tensor | None
) -> dict[Variance, np.ndarray]:
    """Under the learned variance, or else under both fixed ones."""
    sigma = model.schedule.levels(times, clean)
    seen = model.network_denoiser().at(clean + sigma * noise, sigma, times.to(clean), condition)
    if model.is_bounded:
        seen = seen._replace(clean=seen.clean.clamp(-1, 1))
    kinds: list[Variance] = ["learned"] if model.variance == "learned" else ["small", "large"]
    return {
        kind: total(bounds.step_cost(model.schedule, times, clean, seen, kind, model.is_bounded))
        for kind in kinds
    }


def ode_grid(model: Model, step: float = ODE_STEP) -> list[float]:
    """Even in log σ."""
    first, last = np.log(
        [model.schedule.sigmas[0], min(model.schedule.sigmas[-1], _HIGHEST_ODE_LEVEL)]
    )
    return np.linspace(first, last, 1 + math.ceil((last - first) / step)).tolist()


def ode_cost(
    denoiser: Denoiser, grid: list[float], clean: Tensor, probes: Tensor, condition: Tensor | None
) -> np.ndarray:
    """By the probability-flow ODE (Song et al., arXiv 2011.13456), with classic Runge-Kutta steps.

    `probes` are random signs for Hutchinson's estimate of the divergence.
    """

    def slopes(state: Tensor, log_sigma: float) -> tuple[Tensor, np.ndarray]:
        """Of DDPM's state, whose variance stays near 1, and of its log volume."""
        signal = 1 / math.hypot(1, sigma := math.exp(log_sigma))
        with torch.enable_grad():
            noisy = (state / signal).requires_grad_()
            estimate = denoiser(noisy, sigma, condition).clean
            (pulled,) = torch.autograd.grad(estimate, noisy, probes)
        return signal * (signal * state - estimate.detach()), total(signal**2 - pulled * probes)

    signal = 1 / math.hypot(1, math.exp(grid[0]))
    state, growth = clean * signal, np.full(len(clean), clean[0].numel() * math.log(signal))
    for start, end in pairwise(grid):
        span, last, moved = end - start, torch.zeros_like(state), state
        for reach, weight in ((0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1, 1 / 6)):
            last, divergence = slopes(state + reach * span * last, start + reach * span)
            moved, growth = moved + weight * span * last, growth + weight * span * divergence
        state = moved
    return -total(bounds.normal_log_density(state, 0, state.new_zeros(()))) - growth


class VaeCosts(NamedTuple):
    """The first two add up to minus the lower bound."""

    prior: np.ndarray
    decoder: np.ndarray
    importance_weighted: np.ndarray


@torch.no_grad()
def vae_costs(autoencoder: Autoencoder, values: Tensor, noises: Tensor) -> VaeCosts:
    """`noises` is draws × examples × code. The last cost is Burda et al.'s (arXiv 1509.00519)."""
    mean, log_scale = autoencoder.encode(values)
    decoding, log_weights = [], []
    for noise in noises:
        codes = mean + log_scale.exp() * noise
        decoding.append(total(bounds.decoding_cost(values, *autoencoder.decode(codes))))
        log_weights.append(total((noise**2 - codes**2) / 2 + log_scale) - decoding[-1])
    weighted = math.log(len(noises)) - np.logaddexp.reduce(log_weights)
    prior = total(bounds.normal_divergence(mean, 2 * log_scale))
    return VaeCosts(prior, np.mean(decoding, 0), weighted)
