"""The one sampling loop, and the solvers that need no fitting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from fairdraw.diffusion.denoiser import Denoiser, Prediction
from fairdraw.diffusion.schedule import Levels, Schedule, Variance, reverse_variances

# Fresh standard normal noise in the shape of the batch.
DrawNoise = Callable[[], Tensor]

_FEW_STEPS, _MANY_STEPS = 12, 36
_GAUSS_POINTS, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(16)


class Solver(Protocol):
    """Moves a batch down the noise levels `sigmas`, and from the last of them to no noise.

    `history` is the solver's own memory of one batch.
    """

    @property
    def sigmas(self) -> Levels: ...

    def start(self, noise: Tensor, history: list[Tensor]) -> Tensor: ...

    def step(
        self, index: int, state: Tensor, seen: Prediction, history: list[Tensor], draw: DrawNoise
    ) -> Tensor: ...


@dataclass(frozen=True)
class Step:
    """One denoiser call: its level and input, its clean estimate, and where the solver went."""

    sigma: float
    state: Tensor
    clean: Tensor
    result: Tensor


def no_noise() -> Tensor:
    raise TypeError("A stochastic solver needs a source of noise: pass `draw`.")


def solve(
    denoiser: Denoiser,
    solver: Solver,
    noise: Tensor,
    condition: Tensor | None = None,
    draw: DrawNoise = no_noise,
) -> Iterator[Step]:
    """Turn standard normal `noise` into samples, which are the last step's `result`."""
    history: list[Tensor] = []
    state = solver.start(noise, history)
    for index, sigma in enumerate(solver.sigmas.tolist()):
        seen = denoiser(state, sigma, condition)
        result = solver.step(index, state, seen, history, draw)
        yield Step(sigma, state, seen.clean, result)
        state = result


@dataclass(frozen=True, eq=False)
class _FromLastLevel:
    sigmas: Levels

    def start(self, noise: Tensor, history: list[Tensor]) -> Tensor:
        return noise * math.hypot(1, self.sigmas[0])


@dataclass(frozen=True, eq=False)
class FirstOrder(_FromLastLevel):
    """DDIM (Song et al., arXiv 2010.02502). With η = 1 it is ancestral DDPM.

    A level may repeat. The step then goes down to the next lower one and is noised up again, as in
    RePaint (Lugmayr et al., arXiv 2201.09865).
    """

    eta: float = 0.0
    variance: Variance = "small"

    def step(
        self, index: int, state: Tensor, seen: Prediction, history: list[Tensor], draw: DrawNoise
    ) -> Tensor:
        now = float(self.sigmas[index])
        then = float(self.sigmas[self.sigmas < now].max(initial=0))
        moved = self._down(now, then, seen, draw) if then else seen.clean
        is_repeated = now in self.sigmas[index + 1 : index + 2]
        return moved + math.sqrt(now**2 - then**2) * draw() if is_repeated else moved

    def _down(self, now: float, then: float, seen: Prediction, draw: DrawNoise) -> Tensor:
        small, large = reverse_variances(now, then)
        mean = seen.clean + math.sqrt(max(then**2 - self.eta**2 * small, 0)) * seen.noise
        if self.variance == "learned":
            assert seen.spread is not None
            return mean + math.sqrt(small) * (large / small) ** (seen.spread / 2) * draw()
        variance = large if self.variance == "large" else self.eta**2 * small
        return mean + math.sqrt(variance) * draw() if variance else mean


@dataclass(frozen=True, eq=False)
class AlongScore(_FromLastLevel):
    """Euler steps of the reverse SDE or the probability-flow ODE (Song et al., 2011.13456)."""

    stochastic: bool

    def step(
        self, index: int, state: Tensor, seen: Prediction, history: list[Tensor], draw: DrawNoise
    ) -> Tensor:
        if index == len(self.sigmas) - 1:
            return seen.clean
        now, then = self.sigmas[index : index + 2].tolist()
        if not self.stochastic:
            return state + now * (now - then) * seen.score(now)
        return state + (now**2 - then**2) * seen.score(now) + math.sqrt(now**2 - then**2) * draw()


@dataclass(frozen=True, eq=False)
class Direct(_FromLastLevel):
    """For a standard normal law, such as that of a VAE's codes: the noise is the sample."""

    def step(
        self, index: int, state: Tensor, seen: Prediction, history: list[Tensor], draw: DrawNoise
    ) -> Tensor:
        return state / math.hypot(1, self.sigmas[0])


def integrate(
    state: Tensor, now: float, then: float, nodes: Levels, estimates: Sequence[Tensor]
) -> Tensor:
    """Move `state` from level `now` to `then` along the probability-flow ODE.

    Exact if the clean estimate is the polynomial in log σ through `estimates` at `nodes`.
    """
    span = math.log(now / then)
    heights = (_GAUSS_POINTS + 1) * span / 2
    powers = np.arange(len(nodes))[:, None]
    moments = (heights**powers * np.exp(-heights)) @ _GAUSS_WEIGHTS * span / 2
    weights = np.linalg.solve(np.log(nodes / then) ** powers, moments)
    moved = state * (then / now)
    for weight, estimate in zip(weights.tolist(), estimates, strict=True):
        moved.add_(estimate, alpha=weight)
    return moved


@dataclass(frozen=True, eq=False)
class Multistep(_FromLastLevel):
    """An exponential Adams predictor-corrector, akin to UniPC (Zhao et al., arXiv 2302.04867).

    Each new estimate first corrects the step that led to it, which costs no call. The history is
    the corrected state, then the latest clean estimates.
    """

    order: int = 3

    @classmethod
    def fine(cls, schedule: Schedule, steps: int) -> "Multistep":
        """With levels even in log σ over the whole schedule: the surest way to converge."""
        return cls(np.geomspace(schedule.sigmas[-1], schedule.sigmas[0], steps))

    @classmethod
    def spaced(cls, schedule: Schedule, steps: int, dimensions: int) -> "Multistep":
        """With few levels crowded where samples of this many dimensions take shape."""
        if steps >= _MANY_STEPS:
            return cls.fine(schedule, steps)
        centre = schedule.busiest_level(dimensions)
        order, reach = (2, 1.5) if steps <= _FEW_STEPS else (3, 4)
        top, bottom = max(80, 10 * steps) * centre, 5.5 * centre / steps**2
        sigmas = schedule.crowded(steps, top, centre, bottom, reach)
        sigmas[0] = schedule.sigmas[-1]
        return cls(sigmas, order)

    def step(
        self, index: int, state: Tensor, seen: Prediction, history: list[Tensor], draw: DrawNoise
    ) -> Tensor:
        sigmas, left = self.sigmas, len(self.sigmas) - 1 - index
        if not left:
            return seen.clean
        estimates = [*history[1:], seen.clean]
        nodes = sigmas[index + 1 - len(estimates) : index + 1]
        if history:
            state = integrate(history[0], sigmas[index - 1], sigmas[index], nodes, estimates)
        # The last steps are the longest, and a high order would overshoot on them.
        order = min(self.order, left)
        history[:] = [state, *estimates[-order:]]
        return integrate(state, sigmas[index], sigmas[index + 1], nodes[-order:], history[1:])
