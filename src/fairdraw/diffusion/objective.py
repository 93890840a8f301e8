"""The losses: of denoising, of a VAE, and of a vocoder."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor, nn

from fairdraw.diffusion import bounds
from fairdraw.diffusion.codecs import Latent
from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.diffusion.denoiser import Prediction, input_scale, wanted_output
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.spectrograms import Waveform
from fairdraw.files.datasets import Dataset
from fairdraw.files.scratch import spool
from fairdraw.training.devices import mixed_precision
from fairdraw.training.loop import Objective

# The share of examples shown without their condition, which teaches the model that guidance needs.
UNLABELLED_SHARE = 0.1
_BOUND_WEIGHT = 0.001
# An autoencoder of small codes trains on crops of this side.
CROP = 64
_SEGMENT_FRAMES, _MARGIN_FRAMES = 16, 4
_ROWS_AT_ONCE = 256


def uniform_shares(count: int, generator: torch.Generator) -> Tensor:
    """One from each slice of [0, 1): still uniform, with less variance."""
    slices = torch.randperm(count, generator=generator)
    return (slices + torch.rand(count, generator=generator, dtype=torch.float64)) / count


def without_some_conditions(
    model: Conditioned, conditions: Tensor, generator: torch.Generator
) -> Tensor:
    share = 0 if model.guidance is None else UNLABELLED_SHARE
    conditions[torch.rand(len(conditions), generator=generator) < share] = model.no_condition
    return conditions


def encode_all(
    data: Dataset, encode: Callable[[np.ndarray], Tensor], dtype: DTypeLike, shape: Sequence[int]
) -> np.ndarray:
    """Every example's code, made once and kept on disk."""
    count = len(data.examples)
    parts = (data.values(np.s_[at : at + _ROWS_AT_ONCE]) for at in range(0, count, _ROWS_AT_ONCE))
    return spool((encode(part).numpy() for part in parts), dtype, (count, *shape))


def random_crops(images: Tensor, generator: torch.Generator) -> Tensor:
    for axis in (1, 2):
        side = min(CROP, whole := images.shape[1 + axis])
        starts = torch.randint(whole - side + 1, [len(images)], generator=generator).tolist()
        images = torch.stack(
            [x.narrow(axis, at, side) for x, at in zip(images, starts, strict=True)]
        )
    return images


def _output(network: nn.Module, noisy: Tensor, *more: Tensor) -> Tensor:
    """Convolutions on a GPU gain from bfloat16. Those on a CPU have our float32 kernels."""
    with mixed_precision(noisy.device) if noisy.is_cuda and noisy.ndim > 2 else nullcontext():
        return network(noisy, *more).float()


@dataclass
class _OnData:
    model: Model
    data: Dataset

    @property
    def replays(self) -> bool:
        return self.model.variance != "learned"

    def __len__(self) -> int:
        return len(self.data.examples)


class Denoising(_OnData):
    """Squared error of the model's target at uniform time steps: DDPM's simple loss.

    A learned variance adds a thousandth of the bound (Nichol and Dhariwal, arXiv 2102.09672).
    """

    def __init__(self, model: Model, data: Dataset) -> None:
        super().__init__(model, data)
        self._conditions, self._codes = model.conditions_of(data), None
        if isinstance(codec := model.codec, Latent):
            self._codes = encode_all(data, codec.encode, np.float32, codec.shape)

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> list[Tensor]:
        """Clean examples, noise, time steps, their levels and, if there are any, conditions."""
        model, count = self.model, len(indices)
        if self._codes is None:
            clean = model.codec.encode(self.data.values(indices))
        else:
            clean = torch.from_numpy(self._codes[indices])
        noise = torch.randn(clean.shape, generator=generator)
        times = (uniform_shares(count, generator) * len(model.schedule)).long()
        batch = [clean, noise, times, model.schedule.levels(times, clean)]
        if self._conditions is None:
            return batch
        conditions = torch.from_numpy(self._conditions[indices])
        return [*batch, without_some_conditions(model, conditions, generator)]

    def loss(self, network: nn.Module, *batch: Any) -> tuple[Tensor, float]:
        (clean, noise, times, sigma, *conditions), model = batch, self.model
        noisy = clean + sigma * noise
        output = _output(network, noisy * input_scale(model.target, sigma), times, *conditions)
        wanted = wanted_output(model.target, clean, noise, sigma)
        loss = (output[:, : clean.shape[1]] - wanted).square().sum()
        if model.variance == "learned":
            # The bound trains the variance alone.
            seen = Prediction.from_output(model.target, output, noisy, sigma)
            seen = seen._replace(clean=seen.clean.detach())
            cost = bounds.step_cost(model.schedule, times, clean, seen, "learned", model.is_bounded)
            loss = loss + _BOUND_WEIGHT * len(model.schedule) * cost.sum() / math.log(2)
        return loss, clean.numel()


class Autoencoding(_OnData):
    """Minus the evidence lower bound, in nats for each coordinate."""

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> list[Tensor]:
        codec = self.model.codec
        assert isinstance(codec, Latent)
        values, config = codec.outer.encode(self.data.values(indices)), codec.autoencoder.config
        shape = config.code_shape
        if not config.flat:
            values = random_crops(values, generator)
            shape = replace(config, shape=values.shape[1:]).code_shape
        return [values, torch.randn(len(values), *shape, generator=generator)]

    def loss(self, network: Any, *batch: Any) -> tuple[Tensor, float]:
        values, noise = batch
        mean, log_scale = network.autoencoder.encode(values)
        law = network.autoencoder.decode(mean + log_scale.exp() * noise)
        cost = bounds.decoding_cost(values, *law).sum()
        return cost + bounds.normal_divergence(mean, 2 * log_scale).sum(), values.numel()


@dataclass
class Vocoding:
    """WaveGrad's absolute error, at continuous noise levels, on random stretches of the sound."""

    model: Model
    codec: Waveform
    sound: np.ndarray
    replays = True

    def __len__(self) -> int:
        return max(1, len(self.sound) // (_SEGMENT_FRAMES * self.codec.hop))

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> list[Tensor]:
        codec, count, hop = self.codec, len(indices), self.codec.hop
        starts = (indices + torch.rand(count, generator=generator).numpy()) * _SEGMENT_FRAMES * hop
        places = starts.astype(int)[:, None] + np.arange(
            (_SEGMENT_FRAMES + 2 * _MARGIN_FRAMES) * hop
        )
        sounds = torch.from_numpy(self.sound[places % len(self.sound)])
        mel = codec.mel(sounds)
        # The margins are spoilt by the cut.
        clean = codec.encode(sounds, mel)[..., _MARGIN_FRAMES * hop : -_MARGIN_FRAMES * hop]
        noise = torch.randn(clean.shape, generator=generator)
        times = (uniform_shares(count, generator) * (len(self.model.schedule) - 1)).float()
        sigma = self.model.schedule.levels(times, clean)
        return [clean, noise, times, sigma, mel[..., _MARGIN_FRAMES:-_MARGIN_FRAMES]]

    def loss(self, network: nn.Module, *batch: Any) -> tuple[Tensor, float]:
        (clean, noise, times, sigma, mel), target = batch, self.model.target
        output = _output(network, (clean + sigma * noise) * input_scale(target, sigma), times, mel)
        return (output - wanted_output(target, clean, noise, sigma)).abs().sum(), clean.numel()


def objective_for(model: Model, data: Dataset) -> Objective:
    if model.waveform:
        return Vocoding(model, model.waveform, data.examples)
    return (Autoencoding if model.method == "vae" else Denoising)(model, data)
