"""`invert`: the noise from which DDIM draws given images."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fairdraw.diffusion.denoiser import Denoiser
from fairdraw.diffusion.editing import Given, read_like
from fairdraw.diffusion.loading import AnyModel, Source, as_model
from fairdraw.diffusion.samplers import choose_sampler
from fairdraw.diffusion.schedule import Levels
from fairdraw.diffusion.solvers import solve
from fairdraw.errors import UserError, require_between
from fairdraw.files.atomic import atomic_path, refuse_overwrite
from fairdraw.progress import Progress, Report, silent


@dataclass(frozen=True, eq=False)
class Inversion:
    """`error` is the mean RMS distance of the originals from what DDIM draws from `noise`."""

    noise: np.ndarray
    steps: int
    error: float
    seconds: float


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(tuple(range(1, first.ndim)), keepdim=True)


def _undo_step(
    gap_at: Callable[[Tensor], Tensor], guess: Tensor, longest: float, rounds: int
) -> Tensor:
    """The noise estimate at which `gap_at` is least, by secant steps for each example.

    Plain fixed-point iteration, which is the first step, diverges where the denoiser is steep.
    """
    gap = gap_at(guess)
    trial = guess + gap
    for _ in range(rounds - 1):
        new = gap_at(trial)
        moved, change = trial - guess, gap - new
        length = _dot(moved, change) / _dot(change, change).clamp(min=1e-30)
        is_better = _dot(new, new) < _dot(gap, gap)
        guess, gap = trial.where(is_better, guess), new.where(is_better, gap)
        trial = guess + length.clamp(0, longest) * gap
    return trial


def undo_ddim(
    denoiser: Denoiser, sigmas: Levels, clean: Tensor, condition: Tensor | None, rounds: int
) -> Tensor:
    """With one round a step, this is the usual inversion."""
    state, noise, below = clean, torch.zeros_like(clean), 0.0

    def gap_at(guess: Tensor) -> Tensor:
        return denoiser(state + (sigma - below) * guess, sigma, condition).noise - guess

    for sigma in sigmas[::-1].tolist():
        noise = _undo_step(gap_at, noise, sigma / below if below else 2, rounds)
        state, below = state + (sigma - below) * noise, sigma
    return state / math.hypot(1, below)


def invert(
    model: AnyModel | Source,
    images: Given,
    out: Source | None = None,
    *,
    steps: int | None = None,
    label: str | int | None = None,
    prompt: str | None = None,
    rounds: int = 3,
    force: bool = False,
    report: Report = silent,
) -> Inversion:
    """Find starts that give `images` back under DDIM at the same steps, unguided and unclipped.

    Args:
        images: An image, a folder of them, an array, or for vectors a table.
        out: A .npy file for the noise, which `sample` takes as `noise`.
        label, prompt: The images' class or caption, if the model has such.
        rounds: Network calls for each step. More come nearer.
    """
    require_between("--rounds", rounds, 1, 100)
    model = as_model(model)
    if path := None if out is None else Path(out).expanduser():
        if path.suffix.lower() != ".npy":
            raise UserError(f"Cannot write noise to {path}. Name a .npy file.")
        refuse_overwrite(path, force)
    if (model.class_counts and label is None) or (model.captions and prompt is None):
        raise UserError(f"{model.name} is conditional. Give the images' --class or --prompt.")
    asked = model.request(label, None if prompt is None else [prompt])
    sampler = choose_sampler(model, "ddim", steps=steps, guidance=1, clip=False)
    data, started = read_like(model, images, "IMAGES"), time.monotonic()
    count, noises, errors = len(data.examples), [], []
    for start in range(0, count, model.batch_size):
        values = data.values(np.s_[start : start + model.batch_size])
        clean = model.codec.encode(values).to(model.device)
        condition = asked.take([0] * len(clean)).conditions.to(model.device) if asked else None
        noise = undo_ddim(sampler.denoiser, sampler.solver.sigmas, clean, condition, rounds)
        *_, last = solve(sampler.denoiser, sampler.solver, noise, condition)
        gaps = (model.codec.decode(last.result) - values).reshape(len(values), -1)
        noises.append(noise.numpy(force=True))
        errors += np.sqrt(np.square(gaps).mean(1)).tolist()
        report(Progress("Inverting", len(errors) / count))
    found = np.concatenate(noises)
    if path:
        with atomic_path(path) as staged, staged.open("wb") as file:
            np.save(file, found)
    return Inversion(found, sampler.steps, float(np.mean(errors)), time.monotonic() - started)
