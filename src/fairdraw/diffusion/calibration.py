"""`calibrate`: fit the few-step solver to a model, check it on other noises, and keep it."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fairdraw.diffusion.calibration_store import Calibration, CalibrationStore
from fairdraw.diffusion.denoiser import Denoiser, Prediction
from fairdraw.diffusion.fitting import MOST_TRIALS, Solutions, fit_solver, search_levels
from fairdraw.diffusion.loading import AnyModel, Source, as_model
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.randomness import MAX_SEED, Draws
from fairdraw.diffusion.solvers import Multistep
from fairdraw.errors import UserError, require_between
from fairdraw.nets.cost import count_flops
from fairdraw.progress import Progress, Report, silent

log = logging.getLogger(__name__)

DEFAULT_STEPS = 10
MAX_STEPS = 50
FEWEST_NOISES = 16
# The default effort is set by arithmetic, not by a clock, so that a seed fixes the result.
_CPU_FLOPS, _ACCELERATOR_FLOPS = 52e12, 3e15
_MOST_TRAJECTORY_VALUES = 2**28
_SEARCH_SHARE = 0.25
_PURPOSE = 1


@dataclass(frozen=True)
class Effort:
    """How many noises to fit to, and to check on, and how much to spend on each."""

    steps: Sequence[int]
    noises: int
    trials: int = 1

    @property
    def fine_steps(self) -> int:
        # With noises to spare, the fine solutions' own error is what is left to lower.
        return max(36, min(72, self.noises // 3), 3 * max(self.steps))

    @property
    def checks(self) -> int:
        return max(8, self.noises // 4)

    @property
    def trial_noises(self) -> int:
        return max(FEWEST_NOISES, self.noises // 4)

    @property
    def calls(self) -> int:
        """Denoiser calls in all, counted per sample."""
        searching = self.trials * self.trial_noises if self.trials > 1 else 0
        fine = self.fine_steps * (self.noises + self.checks)
        return fine + sum(self.steps) * (self.noises + 2 * self.checks + searching)

    @classmethod
    def within(cls, calls: float, model: Model, steps: Sequence[int]) -> "Effort":
        """The most that `calls` pays for, or else the least that works."""
        least = cls(steps, FEWEST_NOISES)
        useful = max(256, min(4096, 2**16 // model.dimensions))
        fits_memory = _MOST_TRAJECTORY_VALUES // (
            3 * cls(steps, useful).fine_steps * model.dimensions
        )
        for noises in reversed(range(FEWEST_NOISES, min(useful, fits_memory) + 1, 16)):
            per_trial = cls(steps, noises).trial_noises * sum(steps)
            trials = int(min(MOST_TRIALS, max(1, _SEARCH_SHARE * calls / per_trial)))
            if (effort := cls(steps, noises, trials)).calls <= calls:
                return effort
        return least


def affordable_calls(model: Model, guidance: float = 1) -> float:
    """Of the denoiser, for one sample each: about two minutes' worth on two cores."""
    state, usual = torch.zeros(1, *model.codec.shape, device=model.device), model.repertoire()
    condition = usual[0].conditions[:1].to(model.device) if usual else None
    flops = count_flops(model.network, state, state.new_zeros(1), condition)
    budget = _CPU_FLOPS if model.device.type == "cpu" else _ACCELERATOR_FLOPS
    # Small networks do fewer operations a second, as if each call had this overhead.
    return budget / (flops + 1e5 * model.dimensions) / (1 if guidance == 1 else 2)


def _in_batches(model: Model, guidance: float, effort: Effort, report: Report) -> Denoiser:
    """The model's denoiser for any number of samples, reporting its progress through `effort`."""
    denoiser, done = model.denoiser(guidance), 0

    def denoise(noisy: Tensor, sigma: float, condition: Tensor | None) -> Prediction:
        nonlocal done
        parts = []
        for start in range(0, len(noisy), model.batch_size):
            rows = slice(start, start + model.batch_size)
            parts.append(
                denoiser(noisy[rows], sigma, None if condition is None else condition[rows])
            )
            done += len(parts[-1].clean)
            report(Progress("Calibrating", done / effort.calls))
        return Prediction(*map(torch.cat, zip(*(part[:2] for part in parts), strict=True)))

    return denoise


def calibrate(
    model: AnyModel | Source,
    steps: int | Sequence[int] | None = None,
    *,
    guidance: float | None = None,
    noises: int | None = None,
    calls: float | None = None,
    seed: int = 0,
    force: bool = False,
    report: Report = silent,
) -> list[Calibration]:
    """Fit and store a solver for each step count, which `sample` then uses by default.

    Args:
        model: A model, a run folder or a checkpoint's name.
        steps: The numbers of network calls to fit for; by default 10. They share fine solutions.
        guidance: The guidance scale to fit for. By default, the model's.
        noises: How many noises to fit to. By default, what `calls` pays for.
        calls: The denoiser calls to spend on each step count. By default, about two minutes'
            worth on two cores.
        force: Fit again where a calibration is stored, instead of returning that one.
    """
    steps = DEFAULT_STEPS if steps is None else steps
    counts = list(dict.fromkeys(steps)) if isinstance(steps, Sequence) else [steps]
    for count in counts:
        require_between("--steps", count, 1, MAX_STEPS)
    require_between("--noises", noises, FEWEST_NOISES, 100_000)
    require_between("--seed", seed, 0, MAX_SEED)
    model = as_model(model)
    if model.method in ("vae", "wavegrad"):
        raise UserError(f"{model.name} is a {model.method} model, which needs no calibration.")
    guidance = model.guidance_scale(guidance)
    store = CalibrationStore(model, guidance)
    results = {count: stored[1] for count in counts if not force and (stored := store.load(count))}
    for count in results:
        log.info("A calibration for %d steps is already stored. --force fits it again.", count)
    if missing := [count for count in counts if count not in results]:
        if noises:
            effort = Effort(missing, noises, MOST_TRIALS)
        else:
            calls = affordable_calls(model, guidance) if calls is None else calls
            effort = replace(Effort.within(calls, model, [max(missing)]), steps=missing)
        results |= _fit(model, store, effort, seed, report)
    return [results[count] for count in counts]


def _fit(
    model: Model, store: CalibrationStore, effort: Effort, seed: int, report: Report
) -> dict[int, Calibration]:
    started = time.monotonic()
    denoiser = _in_batches(model, store.guidance, effort, report)
    draws = Draws(seed, range(effort.noises + effort.checks), _PURPOSE)
    noise = draws.normal(model.codec.shape).to(model.device)
    # Every class counts alike: `sample` may be asked for the rarest.
    conditions = None
    if usual := model.repertoire():
        conditions = usual[0].conditions[draws.classes([1] * len(usual[1]))].to(model.device)
    fine = Multistep.fine(model.schedule, effort.fine_steps)
    solutions = Solutions.trace(denoiser, fine, noise, conditions)
    if not solutions.samples.isfinite().all():
        raise UserError(f"{model.name} gives values that are not finite, so nothing can be fitted.")
    fitted, unseen = (
        solutions.part(slice(effort.noises)),
        solutions.part(slice(effort.noises, None)),
    )

    results = {}
    for steps in effort.steps:
        tried = fitted.part(slice(effort.trial_noises))
        sigmas = search_levels(denoiser, tried, model.schedule, steps, effort.trials)
        solver, _ = fit_solver(denoiser, fitted, sigmas)
        errors = unseen.errors(denoiser, solver)
        plain = unseen.errors(denoiser, Multistep.spaced(model.schedule, steps, model.dimensions))
        results[steps] = Calibration(
            steps=steps,
            error=errors.mean().item(),
            se=errors.std().item() / math.sqrt(len(errors)),
            uncalibrated_error=plain.mean().item(),
            guidance=store.guidance,
            fitted_noises=effort.noises,
            checked_noises=effort.checks,
            seconds=time.monotonic() - started,
        )
        store.save(solver, results[steps])
        started = time.monotonic()
    return results
