"""Likelihoods of a user's data, in bits for each dimension."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion import bounds
from fairdraw.diffusion.codecs import Latent, Pixels, Standardised
from fairdraw.diffusion.evaluation import likelihood
from fairdraw.diffusion.evaluation.exhibits import cost_by_level, values_picture
from fairdraw.diffusion.evaluation.trial import Measure, Trial
from fairdraw.diffusion.model import Model
from fairdraw.files.pictures import to_bytes

_FEWEST_TIMES, _MOST_TIMES = 12, 200
# Photos differ by about a bit, so a standard error of 0.05 takes some 500 of them.
_BOUND_SHARE = 1.7
_VAE_DRAWS = 64
# A gradient costs about this many calls, and the ODE gets half of a measure's.
_ODE_CALLS = 2 * 2.3


class _Data:
    """Some examples as tensors: images at 8 bits, and vectors standardised."""

    def __init__(self, trial: Trial[Model], count: int) -> None:
        model, self.rows = trial.model, trial.rows(count)
        codec = model.codec.outer if isinstance(model.codec, Latent) else model.codec
        self.values = trial.data.values(self.rows)
        binned = isinstance(codec, Pixels)
        self.clean = codec.encode(to_bytes(self.values) / 127.5 - 1 if binned else self.values)
        self._conditions = model.conditions_of(trial.data.part(self.rows))
        self._device, self._size = model.device, math.prod(codec.data_shape)
        # A density is that of the user's own units.
        self.offset = 0.0
        if isinstance(codec, Standardised):
            self.offset = sum(math.log(scale) for scale in codec.scale if scale)
        self.note = "of 8-bit pixels" if binned else "of the density, in the data's units"
        if codec.shape != tuple(codec.data_shape):
            self.note += ", the padding's cost included"
        if trial.data.labels is not None or trial.data.captions:
            self.note += ", given each one's " + ("caption" if model.captions else "class")

    def take(self, rows: slice | np.ndarray) -> tuple[Tensor, Tensor | None]:
        given = None if self._conditions is None else torch.tensor(self._conditions[rows])
        return self.clean[rows].to(self._device), None if given is None else given.to(self._device)

    def bits(self, measure: str, nats: np.ndarray, note: str) -> Measure:
        return Measure.mean(measure, nats / self._size / math.log(2), note)


def variational_bound(trial: Trial[Model]) -> Iterator[Measure]:
    """Each example tries the decoder, and one time step from each slice of the schedule."""
    model, generator = trial.model, torch.Generator().manual_seed(trial.seed)
    count = len((data := _Data(trial, trial.affordable((_FEWEST_TIMES + 1) / _BOUND_SHARE))).rows)
    tries = int(np.clip(trial.calls / count, _FEWEST_TIMES, _MOST_TIMES))
    chances = likelihood.time_chances(model)
    shares = (np.arange(tries) + torch.rand(count, tries, generator=generator).numpy()) / tries
    picked = np.searchsorted(chances.cumsum()[:-1], shares)
    times = np.pad(picked + 1, ((0, 0), (1, 0))).ravel()
    owners, found = np.repeat(np.arange(count), tries + 1), defaultdict(list)
    for part in trial.batches("Bounding the likelihood", len(times), model.batch_size):
        clean, condition = data.take(owners[part])
        noise = torch.randn(clean.shape, generator=generator).to(clean)
        costs = likelihood.step_costs(model, clean, torch.tensor(times[part]), noise, condition)
        for kind, values in costs.items():
            found[kind].append(values)
    weights = np.pad(1 / (tries * chances[picked]), ((0, 0), (1, 0)), constant_values=1)
    tables = {kind: np.concatenate(x).reshape(weights.shape) * weights for kind, x in found.items()}
    kind, table = min(tables.items(), key=lambda pair: pair[1].sum())
    prior = likelihood.total(bounds.prior_cost(model.schedule, data.clean))
    denoising, decoder = table[:, 1:].sum(1), table[:, 0] + data.offset
    note = (
        f"An upper bound on the code length {data.note}, with the {kind} variance. Lower is better."
    )
    yield data.bits("bits_per_dim", prior + denoising + decoder, note)
    yield data.bits("prior_bits_per_dim", prior, "Its part for the signal left at the last level.")
    yield data.bits("denoising_bits_per_dim", denoising, "Its part for the reverse steps.")
    yield data.bits("decoder_bits_per_dim", decoder, "Its part for the last step, to the data.")
    spent = table[:, 1:].ravel() / (count * math.prod(model.codec.data_shape) * math.log(2))
    trial.exhibits.append(cost_by_level(model.schedule.sigmas[picked.ravel() + 1], spent))


def ode_likelihood(trial: Trial[Model]) -> Iterator[Measure]:
    model, generator = trial.model, torch.Generator().manual_seed(trial.seed)
    grid, denoiser, costs = likelihood.ode_grid(model), model.network_denoiser(), []
    data = _Data(trial, trial.affordable(4 * len(grid) * _ODE_CALLS))
    for part in trial.batches("Following the ODE", len(data.rows), max(1, model.batch_size // 4)):
        clean, condition = data.take(part)
        probes = (2 * torch.randint(2, clean.shape, generator=generator) - 1).to(clean)
        if model.is_bounded:
            clean = clean + bounds.BIN * (torch.rand(clean.shape, generator=generator) - 0.5).to(
                clean
            )
        costs.append(likelihood.ode_cost(denoiser, grid, clean, probes, condition))
    offset = -model.dimensions * math.log(bounds.BIN) if model.is_bounded else data.offset
    note = (
        f"The probability-flow ODE's code length {data.note}. It is another model than the bound's."
    )
    yield data.bits("ode_bits_per_dim", np.concatenate(costs) + offset, note)


def vae_bounds(trial: Trial[Model]) -> Iterator[Measure]:
    model, generator = trial.model, torch.Generator().manual_seed(trial.seed)
    codec = model.codec
    assert isinstance(codec, Latent)
    data, parts = _Data(trial, trial.affordable(_VAE_DRAWS)), []
    for part in trial.batches("Bounding the likelihood", len(data.rows), model.batch_size):
        clean, _ = data.take(part)
        noises = torch.randn(_VAE_DRAWS, len(clean), *codec.shape, generator=generator)
        parts.append(likelihood.vae_costs(codec.autoencoder, clean, noises.to(clean)))
    prior, decoder, weighted = np.concatenate(parts, axis=1)
    note = f"Minus the evidence lower bound, {data.note}. Lower is better."
    yield data.bits("bits_per_dim", prior + decoder + data.offset, note)
    yield data.bits("prior_bits_per_dim", prior, "Its part for the code.")
    yield data.bits("decoder_bits_per_dim", decoder + data.offset, "Its part for the data.")
    note = f"A tighter bound, from {_VAE_DRAWS} codes for each example."
    yield data.bits("importance_weighted_bits_per_dim", weighted + data.offset, note)


def reconstruction(trial: Trial[Any]) -> Iterator[Measure]:
    codec, values = trial.model.codec, trial.data.values(trial.rows(trial.affordable(8)))
    again = codec.decode(codec.encode(values))
    errors = np.sqrt(np.square(again - values).reshape(len(values), -1).mean(1))
    yield Measure.mean("reconstruction_error", errors, "RMS, through the autoencoder and back.")
    if trial.model.makes_images:
        pairs = np.concatenate([values[:12], again[:12]])
        caption = "Real images above their reconstructions."
        trial.exhibits.append(values_picture(caption, pairs, (), len(pairs) // 2))
