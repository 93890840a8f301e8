"""Fitting the calibrated solver to fine solutions of a denoiser's own ODE."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from fairdraw.diffusion.bands import Spectrum, default_bands
from fairdraw.diffusion.calibrated import TERMS, Calibrated, Fitting
from fairdraw.diffusion.denoiser import Denoiser
from fairdraw.diffusion.schedule import Levels, Schedule
from fairdraw.diffusion.solvers import Solver, integrate, solve


@dataclass(frozen=True)
class Solutions:
    """Fine trajectories from `noise`: at each level, the N states and their clean estimates."""

    noise: Tensor
    condition: Tensor | None
    sigmas: Levels
    states: Tensor
    estimates: Tensor

    @classmethod
    def trace(
        cls, denoiser: Denoiser, solver: Solver, noise: Tensor, condition: Tensor | None
    ) -> "Solutions":
        states, estimates = noise.new_empty(2, len(solver.sigmas), *noise.shape)
        for index, step in enumerate(solve(denoiser, solver, noise, condition)):
            states[index], estimates[index] = step.state, step.clean
        return cls(noise, condition, solver.sigmas, states, estimates)

    def part(self, rows: slice) -> "Solutions":
        condition = None if self.condition is None else self.condition[rows]
        states, estimates = self.states[:, rows], self.estimates[:, rows]
        return Solutions(self.noise[rows], condition, self.sigmas, states, estimates)

    @property
    def samples(self) -> Tensor:
        return self.estimates[-1]

    def state_at(self, sigma: float) -> Tensor:
        """The state at any level, from the one above it and the estimates on both sides."""
        above = max(0, int((self.sigmas >= sigma).sum()) - 1)
        near = slice(max(0, above - 1), above + 3)
        nodes, estimates = self.sigmas[near], list(self.estimates[near])
        return integrate(self.states[above], self.sigmas[above], sigma, nodes, estimates)

    def misses(self, denoiser: Denoiser, solver: Solver) -> Tensor:
        """The solver's samples, less the fine ones."""
        (last,) = deque(solve(denoiser, solver, self.noise, self.condition), maxlen=1)
        return last.result - self.samples

    def errors(self, denoiser: Denoiser, solver: Solver) -> Tensor:
        """Each sample's root-mean-square distance from its fine solution."""
        return _root_mean_square(self.misses(denoiser, solver).flatten(1), axis=1)


def _root_mean_square(values: Tensor, axis: int) -> Tensor:
    return values.square().mean(axis).sqrt()


# A coordinate search scales the top, centre and bottom level by each of these in turn. It never
# lowers the top: that sends rare samples to another basin, which a trial's few noises can miss.
_CHANGES = np.array([
    (1, 1.3, 1), (1, 1, 1.5), (2, 1, 1), (1, 0.75, 1), (1, 1, 0.65), (1, 1.3, 1),
    (1, 1, 1.5), (2, 1, 1), (1, 0.75, 1), (1, 1, 0.65),
])  # fmt: skip
MOST_TRIALS = len(_CHANGES) + 1


def fit_solver(
    denoiser: Denoiser, solutions: Solutions, sigmas: Levels
) -> tuple[Calibrated, Tensor]:
    """The solver with calls at `sigmas`, and its misses on the noises it was fitted to."""
    noise = solutions.noise
    spectrum, bands = Spectrum(noise.shape[1:], noise.device), default_bands(noise.shape[1:])
    targets = [*map(solutions.state_at, sigmas.tolist()), solutions.samples]
    offset = spectrum.analyse(targets[0] - sigmas[0] * noise).mean(0)
    weights = noise.new_zeros(len(sigmas) + 1, TERMS, int(bands.max()) + 1)
    parts = sigmas, weights, offset, bands.to(noise.device), spectrum
    misses = solutions.misses(denoiser, Fitting(*parts, targets))
    return Calibrated(*parts), misses


def search_levels(
    denoiser: Denoiser, solutions: Solutions, schedule: Schedule, steps: int, trials: int
) -> Levels:
    """The best of `trials` placings of the calls, each judged by a real fit."""
    spectrum = Spectrum(solutions.noise.shape[1:], solutions.noise.device)
    # Fine detail has little energy, but eyes and feature networks see it: weigh it up halfway.
    strength = _root_mean_square(spectrum.analyse(solutions.samples), axis=0)
    emphasis = (strength + 1e-3 * strength.mean()).rsqrt()

    def errors(landmarks: Levels) -> Tensor:
        _, misses = fit_solver(denoiser, solutions, schedule.crowded(steps, *landmarks))
        return _root_mean_square(spectrum.analyse(misses) * emphasis, axis=1)

    busiest = schedule.busiest_level(solutions.noise[0].numel())
    best = busiest * np.array([steps**1.5 + 1, 0.8, 2.5 / steps**2])
    if trials > 1:
        least = errors(best)
        for change in _CHANGES[: trials - 1]:
            gains = least - (found := errors(best * change))
            if gains.mean() > 2 * gains.std() / len(gains) ** 0.5:  # more than luck
                best, least = best * change, found
    return schedule.crowded(steps, *best)
