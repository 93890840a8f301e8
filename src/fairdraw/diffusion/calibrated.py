"""The calibrated solver: each state is a fitted linear mix of all that came before it.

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


@dataclass(frozen=True, eq=False)
class Calibrated:
    """The history is the spectra of the noise, of `offset`, and of each clean estimate so far.

    Attributes:
        weights: (steps + 1) × (steps + 2) × bands. Row i mixes the history into state i.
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
        return self._mix(history)

    def step(
        self, index: int, state: Tensor, seen: Prediction, history: list[Tensor], draw: DrawNoise
    ) -> Tensor:
        history.append(self.spectrum.analyse(seen.clean))
        return self._mix(history)

    def _mix(self, history: list[Tensor]) -> Tensor:
        mixed = torch.zeros_like(history[0])
        for weights, term in zip(self.weights[len(history) - 2], history, strict=False):
            mixed.addcmul_(term, weights[self.bands])
        return self.spectrum.synthesise(mixed)


@dataclass(frozen=True, eq=False)
class Fitting(Calibrated):
    """Fills in each row of `weights` just before using it, to come nearest that row's target.

    So every regression sees the estimates that the finished solver itself will make.
    """

    targets: Sequence[Tensor]

    def _mix(self, history: list[Tensor]) -> Tensor:
        row, terms = len(history) - 2, len(history)
        target = self.spectrum.analyse(self.targets[row])
        products = []
        for band in range(self.weights.shape[2]):
            inside = self.bands == band
            table = torch.stack([each[:, inside] for each in [*history, target]], 1).cpu().double()
            products.append(table @ table.mT)
        self.weights[row, :terms] = _least_distances(torch.stack(products)).T.float()
        return super()._mix(history)


def _least_distances(products: Tensor) -> Tensor:
    """Each band's weights for the least mean distance, by reweighted least squares.

    Plain squares would let the few samples that fall into another basin decide the fit.
    `products` is bands × N × K × K: each sample's inner products of the terms and, last, the target.
    """
    trust = torch.ones(products.shape[1], dtype=products.dtype)
    for _ in range(3):
        sums = torch.einsum("n,bnij->bij", trust / trust.mean(), products)
        gram, moments = sums[:, :-1, :-1], sums[:, :-1, -1]
        # Successive estimates are nearly collinear; a slight ridge keeps the weights small.
        ridge = torch.diag_embed(1e-9 * gram.diagonal(dim1=1, dim2=2) + 1e-12)
        weights = torch.linalg.solve(gram + ridge, moments)
        residual = torch.nn.functional.pad(weights, (0, 1), value=-1)
        distances = torch.einsum("bi,bnij,bj->n", residual, products, residual).clamp(min=1e-20).sqrt()
        trust = 1 / distances.clamp(min=distances.median())
    return weights
