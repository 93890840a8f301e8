"""Fitting the calibrated solver to fine solutions of a denoiser's own ODE."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fairdraw.diffusion.bands import Spectrum, default_bands
from fairdraw.diffusion.calibrated import Calibrated, Fitting
from fairdraw.diffusion.denoiser import Denoiser
from fairdraw.diffusion.schedule import Levels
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

    def undecided(self) -> Levels:
        """How much of the samples' spread is still open at each level: from 1, falling to 0.

        Covariance with the final sample ignores the network's errors at high noise.
        """
        final = (self.samples - self.samples.mean(0)).flatten()
        settled = np.array([float(each.flatten() @ final) for each in self.estimates])
        spread = np.sqrt(np.minimum.accumulate(settled[-1] - settled).clip(min=0))
        # The slope keeps it strictly falling, so that it can be inverted.
        spread = spread + (1e-3 * spread[0] + 1e-12) * np.linspace(1, 0, len(spread))
        return spread / spread[0]

    def errors(self, denoiser: Denoiser, solver: Solver) -> Tensor:
        """Each sample's root-mean-square distance from its fine solution."""
        (last,) = deque(solve(denoiser, solver, self.noise, self.condition), maxlen=1)
        return (last.result - self.samples).flatten(1).square().mean(1).sqrt()


@dataclass(frozen=True)
class Spacing:
    """Calls at even steps of `undecided ** (1 / power)`, `lead` and `tail` steps from its ends."""

    lead: float = 0.4
    tail: float = 1.1
    power: float = 1.15

    def sigmas(self, solutions: Solutions, steps: int) -> Levels:
        shares = (np.arange(steps)[::-1] + self.tail) / (steps - 1 + self.tail + self.lead)
        logs = np.interp(-(shares**self.power), -solutions.undecided(), np.log(solutions.sigmas))
        return np.exp(logs)


# A coordinate search tries each change in turn on the best spacing so far.
_CHANGES = [
    ("lead", 0.25), ("power", 1.2), ("tail", 0.7), ("lead", 0), ("power", 1 / 1.2), ("tail", 1.4),
    ("lead", 2), ("power", 1.2), ("tail", 0.7), ("power", 1.1), ("tail", 1.2), ("power", 1 / 1.1),
]  # fmt: skip
MOST_TRIALS = len(_CHANGES) + 1


def fit_solver(
    denoiser: Denoiser, solutions: Solutions, sigmas: Levels
) -> tuple[Calibrated, float]:
    """The solver with calls at `sigmas`, and its mean error on the noises it was fitted to."""
    noise = solutions.noise
    spectrum, bands = Spectrum(noise.shape[1:], noise.device), default_bands(noise.shape[1:])
    targets = [*map(solutions.state_at, sigmas.tolist()), solutions.samples]
    offset = spectrum.analyse(targets[0] - sigmas[0] * noise).mean(0)
    weights = noise.new_zeros(len(sigmas) + 1, len(sigmas) + 2, int(bands.max()) + 1)
    parts = sigmas, weights, offset, bands.to(noise.device), spectrum
    error = solutions.errors(denoiser, Fitting(*parts, targets)).mean().item()
    return Calibrated(*parts), error


def search_spacing(denoiser: Denoiser, solutions: Solutions, steps: int, trials: int) -> Spacing:
    """The best of `trials` spacings, each judged by a real fit."""

    def error(spacing: Spacing) -> float:
        return fit_solver(denoiser, solutions, spacing.sigmas(solutions, steps))[1]

    best = Spacing()
    if trials < 2:
        return best
    least = error(best)
    for name, factor in _CHANGES[: trials - 1]:
        candidate = replace(best, **{name: getattr(best, name) * factor})
        if (found := error(candidate)) < least:
            best, least = candidate, found
    return best
