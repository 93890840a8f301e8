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

    def errors(self, denoiser: Denoiser, solver: Solver) -> Tensor:
        """Each sample's root-mean-square distance from its fine solution."""
        (last,) = deque(solve(denoiser, solver, self.noise, self.condition), maxlen=1)
        return (last.result - self.samples).flatten(1).square().mean(1).sqrt()


# A coordinate search scales the top, centre and bottom level by each of these in turn.
_CHANGES = np.array([
    (1, 1, 0.65), (2, 1, 1), (1, 0.7, 1), (0.6, 1, 1), (1, 1, 0.65), (1, 1.4, 1),
    (1, 1, 1.4), (3, 1, 1), (1, 0.7, 1), (0.7, 1, 1), (1, 1, 0.75), (1, 1.3, 1),
])  # fmt: skip
MOST_TRIALS = len(_CHANGES) + 1


def fit_solver(
    denoiser: Denoiser, solutions: Solutions, sigmas: Levels
) -> tuple[Calibrated, float]:
    """The solver with calls at `sigmas`, and its mean error on the noises it was fitted to."""
    noise = solutions.noise
    spectrum, bands = Spectrum(noise.shape[1:], noise.device), default_bands(noise.shape[1:])
    targets = [*map(solutions.state_at, sigmas.tolist()), solutions.samples]
    offset = spectrum.analyse(targets[0] - sigmas[0] * noise).mean(0)
    weights = noise.new_zeros(len(sigmas) + 1, TERMS, int(bands.max()) + 1)
    parts = sigmas, weights, offset, bands.to(noise.device), spectrum
    error = solutions.errors(denoiser, Fitting(*parts, targets)).mean().item()
    return Calibrated(*parts), error


def search_levels(
    denoiser: Denoiser, solutions: Solutions, schedule: Schedule, steps: int, trials: int
) -> Levels:
    """The best of `trials` placings of the calls, each judged by a real fit."""

    def error(landmarks: Levels) -> float:
        return fit_solver(denoiser, solutions, schedule.crowded(steps, *landmarks))[1]

    centre = schedule.busiest_level(solutions.noise[0].numel())
    best = centre * np.array([2 * steps, 1, 1.6 / steps**1.5])
    if trials > 1:
        least = error(best)
        for change in _CHANGES[: trials - 1]:
            if (found := error(best * change)) < least:
                best, least = best * change, found
    return schedule.crowded(steps, *best)
