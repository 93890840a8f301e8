"""How rows were drawn: what each weighs, and which of them vary together.

Every estimate here has the form ȳ + λ(f̄ − f̄ₗ): the labels' mean, moved by how far the labelled
rows' predictions lie from those of the reference rows. A design says what those means are, and
splits their sampling error into independent units.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fairdraw.errors import UserError

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]


@dataclass(frozen=True)
class Rows:
    """The facts of `size` rows, of which the first `labelled` have labels.

    Attributes:
        weights: Of all rows, or of the labelled alone if all rows together are a plain sample.
        strata, clusters: A number from 0 for each row.
        counts: How many alike unlabelled rows each stands for, where a large table was summarised.
        finite: Whether the target is these rows, and not the population behind them.
    """

    labelled: int
    size: int
    weights: Floats | None = None
    strata: Codes | None = None
    clusters: Codes | None = None
    counts: Floats | None = None
    finite: bool = False

    @property
    def unlabelled(self) -> int:
        return (self.size if self.counts is None else round(self.counts.sum())) - self.labelled

    def take(self, places: Codes) -> "Rows":
        """The rows at `places`, which ascend."""
        arrays = {
            name: values[places[: places.searchsorted(len(values))]]
            for name, values in vars(self).items()
            if isinstance(values, np.ndarray)
        }
        labelled = int(places.searchsorted(self.labelled))
        return replace(self, labelled=labelled, size=len(places), **arrays)  # type: ignore[arg-type]


class Part(NamedTuple):
    """Units × targets of errors. At a given λ they are `fixed` + λ × `moving`."""

    fixed: Floats
    moving: Floats

    def at(self, lam: Floats) -> Floats:
        return self.fixed + lam * self.moving


class Errors(NamedTuple):
    """An estimate's terms and the linearised errors of its units, labelled ones first.

    Attributes:
        by_row: Each labelled row's error through its label; `labelled` sums these by unit.
        reference: Each unit's error through the reference rows' mean.
    """

    label_mean: Floats
    prediction_mean: Floats
    gap: Floats
    by_row: Part
    labelled: Part
    reference: Part


class Design:
    """`on_labelled` and `on_reference` are weights that sum to 1.

    The reference is all rows, unless the `textbook` form is asked for and the design allows it:
    then it is the unlabelled ones. `lam_scale` turns a λ on this reference into the textbook's.
    """

    def __init__(self, rows: Rows, textbook: bool = False) -> None:
        self.rows, self._textbook, n = rows, textbook, rows.labelled
        weights = np.ones(n) if rows.weights is None else rows.weights[:n]
        self.on_labelled = weights / weights.sum()
        self.on_reference, self.lam_scale = self._reference(textbook)
        self.strata = 1
        self._stratum = np.zeros(n, np.intp)
        if rows.strata is not None:
            self._weigh_strata(rows.strata)
        self.unit_names: Codes | None = None
        self._unit: Codes | None = None
        self.units = n
        if rows.clusters is not None:
            self._number_units(rows.clusters)
        cells = np.arange(n) if self._unit is None else self._unit[:n] * self.strata + self._stratum
        cells = np.unique(cells, return_inverse=True)[1] if self._unit is not None else cells
        # A unit's share of its stratum's labels, which is how far it pulls their mean to itself.
        self.leverage = np.bincount(cells, self.on_labelled)[cells] / self._within(self.on_labelled)
        if self.leverage.max() > 1 - 1e-12:
            what = "rows" if rows.clusters is None else "clusters"
            where = "" if rows.strata is None else " in each stratum"
            raise UserError(f"An interval needs labels in at least two {what}{where}. Label more.")
        self.unseen = np.ones(n)
        if rows.finite:
            counts = np.ones(rows.size) if rows.counts is None else rows.counts
            totals = counts.sum() if rows.strata is None else self._totals(counts)[self._stratum]
            self.unseen = np.maximum(1 - self._within(np.ones(n)) / totals, 0)

    def _reference(self, textbook: bool) -> tuple[Floats, float]:
        rows, n = self.rows, self.rows.labelled
        weights = np.ones(rows.size) if rows.counts is None else rows.counts.copy()
        if rows.weights is not None and len(rows.weights) == rows.size > n:
            weights *= rows.weights
            if rows.strata is None and not rows.finite:
                # Two samples, each weighted on its own scale, count by their effective sizes.
                for part in (weights[:n], weights[n:]):
                    part *= part.sum() / (part @ part)
        elif rows.weights is not None:
            weights = weights if rows.size > n else rows.weights
            return weights / weights.sum(), 1
        if rows.strata is not None or rows.finite:
            return weights / weights.sum(), 1
        if textbook and rows.unlabelled > 1:
            weights[:n] = 0
        weights /= weights.sum()
        return weights, float(weights[n:].sum())

    def _weigh_strata(self, strata: Codes) -> None:
        """Each stratum's labels weigh what its rows do, whatever share of them was labelled."""
        self._strata = np.cumsum(np.bincount(strata) > 0)[strata] - 1
        self.strata, self._stratum = int(self._strata.max()) + 1, self._strata[: self.rows.labelled]
        if len(np.unique(self._stratum)) < self.strata:
            raise UserError("A stratum has no labels. Label two of its rows, or merge it.")
        shares = self._totals(self.on_reference)[self._stratum]
        self.on_labelled = self.on_labelled * shares / self._within(self.on_labelled)

    def _number_units(self, clusters: Codes) -> None:
        labelled = np.zeros(clusters.max() + 1, bool)
        labelled[clusters[: self.rows.labelled]] = True
        others = np.flatnonzero(~labelled & (np.bincount(clusters) > 0))
        self.unit_names = names = np.append(np.flatnonzero(labelled), others)
        numbers = np.empty(len(labelled), np.intp)
        numbers[names] = np.arange(len(names))
        self._unit, self.units = numbers[clusters], int(labelled.sum())

    def summarised(self, flags: NDArray[np.bool_]) -> tuple["Design", Floats]:
        """For predictions of yes or no, the same design with its alike unlabelled rows merged."""
        rows, n = self.rows, self.rows.labelled
        if rows.clusters is not None or (rows.weights is not None and len(rows.weights) > n):
            return self, flags.astype(float)
        kinds = flags[n:].astype(np.intp) + (0 if rows.strata is None else 2 * rows.strata[n:])
        counts = np.bincount(kinds, None if rows.counts is None else rows.counts[n:])
        present = np.flatnonzero(counts)
        strata = None if rows.strata is None else np.append(rows.strata[:n], present // 2)
        sizes = np.append(np.ones(n), counts[present]).astype(float)
        merged = replace(rows, size=len(sizes), strata=strata, counts=sizes)
        return Design(merged, self._textbook), np.append(flags[:n], present % 2).astype(float)

    def _totals(self, values: Floats) -> Floats:
        return np.bincount(self._strata, values).astype(float)

    def _within(self, values: Floats) -> Floats:
        """For each labelled row, the sum over the labelled rows of its stratum."""
        return np.bincount(self._stratum, values)[self._stratum].astype(float)

    def by_unit(self, values: Floats) -> Floats:
        """Sums over each unit of the first rows × targets."""
        if self._unit is None:
            return values
        return np.stack([np.bincount(self._unit[: len(values)], each) for each in values.T], 1)

    def _stratum_means(self, values: Floats) -> Floats:
        shares = self.on_labelled / self._within(self.on_labelled)
        sums = np.zeros((self.strata, values.shape[1]))
        if self.strata == 1:
            return sums + shares @ values
        np.add.at(sums, self._stratum, shares[:, None] * values)
        return sums

    def errors(self, labels: Floats, predictions: Floats) -> Errors:
        """`labels` is labelled rows × targets, and `predictions` is all rows × targets."""
        rows, known = self.rows, predictions[: self.rows.labelled]
        label_means, known_means = self._stratum_means(labels), self._stratum_means(known)
        scale = (self.on_labelled * np.sqrt(self.unseen))[:, None]
        by_row = Part(
            scale * (labels - label_means[self._stratum]),
            scale * (known_means[self._stratum] - known),
        )
        label_mean, known_mean = self.on_labelled @ labels, self.on_labelled @ known
        gap = self.on_reference @ predictions - known_mean

        scale = self.on_reference * (not rows.finite)
        if rows.counts is not None:
            scale /= np.sqrt(rows.counts)
        moving = predictions - (known_means + gap)[0 if rows.strata is None else self._strata]
        moving *= scale[:, None]
        moving = self.by_unit(moving)
        fixed = np.broadcast_to(0.0, moving.shape)
        if rows.strata is not None:  # the strata's shares are estimated too
            fixed = self.by_unit(scale[:, None] * (label_means - label_mean)[self._strata])
        labelled = Part(*map(self.by_unit, by_row))
        return Errors(label_mean, known_mean, gap, by_row, labelled, Part(fixed, moving))
