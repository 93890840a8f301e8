"""The terms of variational bounds, in nats for each coordinate."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fairdraw.diffusion.denoiser import Prediction
from fairdraw.diffusion.schedule import Schedule, Variance, reverse_variances

# Images have 256 levels from −1 to 1.
BIN = 2 / 255
_OPEN_END = 1e3


def binned_log_chance(
    values: Tensor, mean: Tensor, log_scale: Tensor, log_cdf: Callable[[Tensor], Tensor]
) -> Tensor:
    """Of each value's bin under a symmetric law. The end bins reach to infinity."""
    low = torch.where(values < BIN / 2 - 1, -_OPEN_END, values - BIN / 2) - mean
    high = torch.where(values > 1 - BIN / 2, _OPEN_END, values + BIN / 2) - mean
    # The lower tail keeps its digits, so the bin is mirrored into it.
    mirrored, precision = low + high > 0, (-log_scale).exp()
    top = (torch.where(mirrored, -low, high) * precision).clamp(max=30)
    bottom = (torch.where(mirrored, -high, low) * precision).maximum(top.clamp(max=0) - 20)
    return log_cdf(top) + (-torch.expm1(log_cdf(bottom) - log_cdf(top))).clamp(min=1e-12).log()


def normal_log_density(values: Tensor, mean: Tensor | float, log_scale: Tensor) -> Tensor:
    return -((values - mean) * (-log_scale).exp()).square() / 2 - log_scale - math.log(math.tau) / 2


def normal_divergence(gap: Tensor, log_ratio: Tensor) -> Tensor:
    """KL(N(`gap`, exp(`log_ratio`)) ‖ N(0, 1))."""
    return (gap.square() + torch.expm1(log_ratio) - log_ratio) / 2


def prior_cost(schedule: Schedule, clean: Tensor) -> Tensor:
    last = float(schedule.sigmas[-1])
    return normal_divergence(clean / math.hypot(1, last), clean.new_tensor(-math.log1p(last**-2)))


def step_cost(
    schedule: Schedule,
    times: Tensor,
    clean: Tensor,
    seen: Prediction,
    variance: Variance,
    binned: bool,
) -> Tensor:
    """What each example's reverse step from its time costs: at time 0, the decoder's term."""
    later = times.clamp(min=1)
    now, then = (
        schedule.levels(each, torch.empty([1] * clean.ndim).double()) for each in (later, later - 1)
    )
    small, large = reverse_variances(now, then)
    is_first = (times == 0).view(now.shape).cpu()
    # The first step has no posterior variance, and borrows the second's.
    signal = 1 / (1 + then**2)
    ends = (signal * small).where(is_first, small), (signal * then**2).where(is_first, large)
    low, high, share, posterior = (
        each.to(clean)
        for each in (ends[0].log(), ends[1].log(), 1 - (then / now) ** 2, small.log())
    )
    log_variance = low if variance == "small" else high
    if variance == "learned":
        assert seen.spread is not None
        log_variance = low + seen.spread * (high - low)
    gap = share * (clean - seen.clean) * (-log_variance / 2).exp()
    cost = normal_divergence(gap, posterior - log_variance)
    if not (first := is_first.flatten().to(clean.device)).any():
        return cost
    law = clean[first], seen.clean[first], log_variance[first] / 2
    chance = binned_log_chance(*law, torch.special.log_ndtr) if binned else normal_log_density(*law)
    return cost.index_put([first], -chance)


def decoding_cost(values: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
    """A VAE's: logistic bins for images, whose tails suit pixels, and normal laws for vectors."""
    if values.ndim > 2:
        return -binned_log_chance(values, mean, log_scale, functional.logsigmoid)
    return -normal_log_density(values, mean, log_scale)
