"""The calibrated solver: each state is a fitted mix of what came before it.

This extends OLSS (Duan et al., arXiv 2305.14677) with a weight per frequency band, and with a
fitted jump from the schedule's last level to the first call, which the network would be wasted on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fairdraw.diffusion.bands import Spectrum
from fairdraw.diffusion.denoiser import Prediction
from fairdraw.diffusion.schedule import Levels
from fairdraw.diffusion.solvers import DrawNoise

_MEMORY = 8
TERMS = 1 + _MEMORY + 6
_VALUES_PER_WEIGHT = 10
_MOST_SHARPENING = 1.5


def _pointwise_terms(seen: Prediction, previous: Tensor) -> list[Tensor]:
    """Products that let a weight depend on the pixel's value: a saturated one is settled early."""
    level = seen.clean.clamp(-1, 1)
    change, noise, square = seen.clean - previous, seen.noise, level * level
    return [change * square, noise * square, change * level, noise * level, square, square * level]


@dataclass(frozen=True, eq=False)
class Calibrated:
    """Each state mixes the spectra of the last state, of the history, and of pointwise terms.

    The history starts as the noise and `offset`, and gains each clean estimate, newest first.

    Attributes:
        weights: (steps + 1) × `TERMS` × bands. Row i makes state i; the last makes the sample.
        offset: The spectrum of the mean first state.
        bands: Each coefficient's band.
    """

    sigmas: Levels
    weights: Tensor
    offset: Tensor
    bands: Tensor
    spectrum: Spectrum

    def start(self, noise: Tensor, history: list[Tensor]) -> Tensor:
        history += [self.spectrum.analyse(noise), self.offset.expand(len(noise), -1)]
        return self._mix(0, history)

    def step(
        self, index: int, state: Tensor, seen: Prediction, history: list[Tensor], draw: DrawNoise
    ) -> Tensor:
        analyse = self.spectrum.analyse
        pointwise = _pointwise_terms(seen, self.spectrum.synthesise(history[0])) if index else []
        history[:] = [analyse(seen.clean), *history][:_MEMORY]
        return self._mix(index + 1, [analyse(state), *history, *map(analyse, pointwise)])

    def _mix(self, row: int, terms: list[Tensor]) -> Tensor:
        mixed = torch.zeros_like(terms[0])
        for weights, term in zip(self.weights[row], terms, strict=False):
            mixed.addcmul_(term, weights[self.bands])
        return self.spectrum.synthesise(mixed)


@dataclass(frozen=True, eq=False)
class Fitting(Calibrated):
    """Fills in each row of `weights` just before using it, to come nearest that row's target.

    So every regression sees the estimates that the finished solver itself will make.
    """

    targets: Sequence[Tensor]

    def _mix(self, row: int, terms: list[Tensor]) -> Tensor:
        columns, products = [*terms, self.spectrum.analyse(self.targets[row])], []
        for band in range(self.weights.shape[2]):
            inside = self.bands == band
            table = torch.stack([each[:, inside] for each in columns], 1).cpu().double()
            # A narrow band has too few values to fit every term, and makes do with the first.
            table[:, max(4, table[:, 0].numel() // _VALUES_PER_WEIGHT) : -1] = 0
            products.append(table @ table.mT)
        weights = _least_distances(stacked := torch.stack(products))
        if row == len(self.sigmas):
            weights *= _energy_shortfall(weights, stacked.sum(1))[:, None]
        self.weights[row, : len(terms)] = weights.T.float()
        return super()._mix(row, terms)


def _least_distances(products: Tensor) -> Tensor:
    """Each band's weights for the least mean distance, by reweighted least squares.

    Plain squares would let the few samples that fall into another basin decide the fit.
    `products` is bands × N × K × K: inner products per sample of the terms and, last, the target.
    """
    trust = torch.ones(products.shape[1], dtype=products.dtype)
    for _ in range(3):
        sums = torch.einsum("n,bnij->bij", trust / trust.mean(), products)
        gram, moments = sums[:, :-1, :-1], sums[:, :-1, -1]
        # Successive estimates are nearly collinear; a slight ridge keeps the weights small.
        ridge = torch.diag_embed(1e-9 * gram.diagonal(dim1=1, dim2=2) + 1e-12)
        weights = torch.linalg.solve(gram + ridge, moments)
        residual = torch.nn.functional.pad(weights, (0, 1), value=-1)
        distances = (
            torch.einsum("bi,bnij,bj->n", residual, products, residual).clamp(min=1e-20).sqrt()
        )
        trust = 1 / distances.clamp(min=distances.median())
    return weights


def _energy_shortfall(weights: Tensor, sums: Tensor) -> Tensor:
    """The factor that gives each band its target's energy. Unscaled, a regression blurs."""
    fitted = torch.einsum("bi,bij,bj->b", weights, sums[:, :-1, :-1], weights)
    return (sums[:, -1, -1] / fitted.clamp(min=1e-12)).sqrt().clamp(max=_MOST_SHARPENING)
