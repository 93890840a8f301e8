"""Checked data, and the estimates that can be made from it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fairdraw.errors import UserError
from fairdraw.stats.design import Codes, Design, Floats, Rows
from fairdraw.stats.equations import Equation, Glm
from fairdraw.stats.fits import Fit, Method
from fairdraw.stats.means import fit_means
from fairdraw.stats.quantiles import fit_quantile
from fairdraw.stats.results import Corrected, z_of
from fairdraw.stats.solving import fit_equation

log = logging.getLogger(__name__)

_DOUBT_LEVEL = 0.002


@dataclass(frozen=True)
class Sample:
    """Finite numbers: a label for each labelled row, and a prediction for every row.

    Attributes:
        counted: The class that a label of 1 stands for, if labels can only be 0 or 1.
        x: Every row's terms, for an equation.
        cluster_names: What the numbers in `rows.clusters` stand for.
    """

    rows: Rows
    labels: Floats
    predictions: Floats
    counted: str | None = None
    x: Floats | None = None
    cluster_names: NDArray[Any] | None = None

    def take(self, places: Codes) -> "Sample":
        rows = self.rows.take(places)
        return replace(
            self,
            rows=rows,
            labels=self.labels[places[: rows.labelled]],
            predictions=self.predictions[places],
            x=None if self.x is None else self.x[places],
        )


class Target(Protocol):
    def names(self, sample: Sample) -> Sequence[str]: ...

    def fit(self, design: Design, sample: Sample, method: Method) -> Fit: ...


@dataclass(frozen=True)
class Mean:
    name: str | None = None

    def names(self, sample: Sample) -> Sequence[str]:
        return [self.name or ("mean" if sample.counted is None else f"share of {sample.counted}")]

    def fit(self, design: Design, sample: Sample, method: Method) -> Fit:
        columns = sample.labels[:, None], sample.predictions[:, None]
        return fit_means(design, *columns, method, binary=sample.counted is not None)


@dataclass(frozen=True)
class Quantile:
    q: float

    def __post_init__(self) -> None:
        if not 0 < self.q < 1:
            raise UserError(f"--quantile must lie between 0 and 1, such as 0.5, not {self.q}.")

    def names(self, sample: Sample) -> Sequence[str]:
        return [f"quantile {self.q:g}"]

    def fit(self, design: Design, sample: Sample, method: Method) -> Fit:
        return fit_quantile(design, sample.labels, sample.predictions, self.q, method)


@dataclass(frozen=True)
class Root:
    equation: Equation
    terms: Sequence[str] | None = None

    def names(self, sample: Sample) -> Sequence[str]:
        assert sample.x is not None
        count = len(self.equation.start(sample.x[: len(sample.labels)], sample.labels))
        if self.terms is not None and len(self.terms) != count:
            raise UserError(f"There are {len(self.terms)} names for {count} coefficients.")
        return self.terms or [f"coefficient {index}" for index in range(count)]

    def fit(self, design: Design, sample: Sample, method: Method) -> Fit:
        assert sample.x is not None
        if isinstance(self.equation, Glm):
            _require_independent(sample.x[: len(sample.labels)], self.names(sample))
        data = sample.x, sample.labels, sample.predictions
        return fit_equation(design, self.equation, *data, method)


def _require_independent(x: Floats, terms: Sequence[str]) -> None:
    if len(x) <= len(terms):
        raise UserError(
            f"{len(x)} labels cannot settle {len(terms)} coefficients. Have about ten for each."
        )
    left = np.abs(np.diagonal(np.linalg.qr(x, "r")))
    for index in np.flatnonzero(left <= 1e-9 * np.linalg.norm(x, axis=0)).tolist():
        raise UserError(
            f"Among the labelled rows, the term {terms[index]} is always 0 or follows from the "
            "terms before it. Drop or merge it, or label rows that tell them apart."
        )


def _one_of(fit: Fit, index: int, z: float) -> tuple[float, float]:
    lower, upper = fit.bounds(z)
    return float(lower[index]), float(upper[index])


def correct(
    sample: Sample, target: Target, method: Method, level: float, check: bool = True
) -> list[Corrected]:
    """With `check`, say if the labelled rows do not look like the rest."""
    if sample.rows.labelled < 2:
        raise UserError(f"An interval needs two labels or more, not {sample.rows.labelled}.")
    design = Design(sample.rows, textbook=method.lam is not None)
    fit, notices = target.fit(design, sample, method), []
    if check and _unlike_the_rest(design, sample.predictions):
        notices.append(
            "The labelled rows' predictions differ plainly from the others', so they do not look "
            "like a random sample, and the interval may be wrong. If they were chosen by "
            "stratum or with known chances, give the strata or the weights."
        )
        log.warning(notices[0])
    lower, upper = fit.bounds(z_of(level))
    units = None
    if fit.influence:
        names = sample.cluster_names
        units = fit.influence[0] if names is None else names[fit.influence[0]]
    return [
        Corrected(
            estimate=float(fit.estimate[index]),
            se=float(fit.se[index]),
            lower=float(lower[index]),
            upper=float(upper[index]),
            name=name,
            level=level,
            labelled=sample.rows.labelled,
            unlabelled=sample.rows.unlabelled,
            lam=float(fit.lam[index]) * design.lam_scale,
            notices=tuple(notices),
            bounds=partial(_one_of, fit, index),
            influence=None
            if units is None or not fit.influence
            else (units, fit.influence[1][:, index]),
        )
        for index, name in enumerate(target.names(sample))
    ]


def _unlike_the_rest(design: Design, predictions: Floats) -> bool:
    """Bernstein's bound on the gap in the predictions' centre and spread: safe for rare values."""
    everyone = Design(design.rows) if not design.on_reference[0] else design
    shares = design.by_unit(design.on_labelled[:, None])
    offsets = predictions - everyone.on_reference @ predictions
    if np.ptp(offsets) == 0:
        return False
    # A summarised table keeps only its mean and variance.
    features = (np.square, np.sign) if design.rows.counts is None else (np.square,)
    for feature in (np.asarray, *features):
        values = feature(offsets)
        mean = everyone.on_reference @ values
        variance = everyone.on_reference @ values**2 - mean**2
        gap = abs(design.on_labelled @ values[: design.rows.labelled] - mean)
        reach = shares.max() * max(values.max() - mean, mean - values.min())
        allowed = 2 * (variance * np.square(shares).sum() + reach * gap / 3)
        if gap > 1e-9 * np.abs(values).max() and gap**2 > math.log(2 / _DOUBT_LEVEL) * allowed:
            return True
    return False
