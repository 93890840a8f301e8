"""The three answers to one question, and what the predictions were worth."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fairdraw.errors import UserError
from fairdraw.stats.design import Design
from fairdraw.stats.estimate import Estimate
from fairdraw.stats.fits import Method
from fairdraw.stats.quantiles import weighted_quantile
from fairdraw.stats.results import Corrected, z_of
from fairdraw.stats.sample import Mean, Quantile, Sample, Target, correct

# Predictions that add less than this share to the labels get an explanation.
_LITTLE = 0.25


@dataclass(frozen=True)
class Answer:
    """One target, for the whole table, a `group`, or one group less another.

    Attributes:
        labels_only: None where the labels alone settle nothing.
        predictions_only: What taking the predictions for the truth gives. Its interval is not
            valid for the target.
        note: Why the predictions were worth little, if they were.
    """

    target: str
    group: str | None
    corrected: Corrected
    labels_only: Corrected | None
    predictions_only: Estimate | None
    note: str | None = None
    null: float | None = None
    p_value: float | None = None

    @property
    def title(self) -> str:
        return self.target if self.group is None else f"{self.target}, {self.group}"

    @property
    def worth(self) -> float | None:
        """The number of labels that would give as narrow an interval without predictions."""
        if not self.labels_only:
            return None
        ours, theirs = (each.upper - each.lower for each in (self.corrected, self.labels_only))
        if not (0 < ours < math.inf and 0 < theirs < math.inf):
            return None
        return self.corrected.labelled * (theirs / ours) ** 2

    def minus(self, other: "Answer") -> "Answer":
        naive, z = None, z_of(self.corrected.level)
        if (first := self.predictions_only) and (second := other.predictions_only):
            gap, se = first.estimate - second.estimate, math.hypot(first.se, second.se)
            naive = Estimate(gap, se, gap - z * se, gap + z * se)
        return Answer(
            self.target,
            f"{self.group} − {other.group}",
            self.corrected.minus(other.corrected),
            self.labels_only and other.labels_only and self.labels_only.minus(other.labels_only),
            naive,
        )

    def describe(self) -> str:
        """In words, as a small table."""
        result = self.corrected
        # Two digits of the standard error are as many as mean anything.
        scale = result.se if 0 < result.se < math.inf else abs(result.estimate) / 100 or 1
        digits = min(15, max(0, 1 - math.floor(math.log10(scale))))
        lines = [
            f"{self.title}: {result.labelled:,} labelled rows, {result.unlabelled:,} unlabelled",
            f"  {'':18}{'estimate':>12}   {100 * result.level:g}% interval",
        ]
        for name, each, remark in (
            ("labels only", self.labels_only, ""),
            ("predictions only", self.predictions_only, "   (not valid: may be biased)"),
            ("corrected", result, ""),
        ):
            if each:
                estimate, lower, upper = (
                    f"{x:,.{digits}f}" for x in (each.estimate, each.lower, each.upper)
                )
                lines.append(f"  {name:18}{estimate:>12}   {lower} to {upper}{remark}")
        if self.p_value is not None:
            lines.append(f"  p = {self.p_value:.2g} against {self.null:g}.")
        if (worth := self.worth) is not None:
            more = round(worth) - result.labelled
            gain = f"were worth {more:,} more labels" if more > 0 else "added nothing"
            lines.append(f"  The predictions {gain}. {self.note or ''}".rstrip())
        return "\n".join(lines) + "\n"

    def as_dict(self) -> dict[str, Any]:
        def figures(each: Estimate) -> dict[str, float]:
            return {name: getattr(each, name) for name in ("estimate", "se", "lower", "upper")}

        result = self.corrected
        return {"target": self.target, "group": self.group} | figures(result) | {
            "level": result.level,
            "labelled": result.labelled,
            "unlabelled": result.unlabelled,
            "lambda": result.lam,
            "null": self.null,
            "p_value": self.p_value,
            "worth": self.worth,
            "labels_only": self.labels_only and figures(self.labels_only),
            "predictions_only": self.predictions_only and figures(self.predictions_only),
            "notes": [*result.notices, *filter(None, [self.note])],
        }  # fmt: skip


def _taken_as_true(sample: Sample, target: Target, level: float) -> list[Estimate]:
    as_labels = replace(sample, labels=sample.predictions[: sample.rows.labelled], counted=None)
    # With predictions for labels and λ = 1, the labelled rows' terms cancel.
    design, method, z = Design(sample.rows), Method(1, normal=True), z_of(level)
    if not isinstance(target, Quantile):
        fit = target.fit(design, as_labels, method)
        return [Estimate.normal(float(x), float(se), level) for x, se in zip(*fit[:2], strict=True)]
    value = weighted_quantile(sample.predictions, design.on_reference, target.q)
    below = (sample.predictions <= value).astype(float)
    flags = replace(as_labels, labels=below[: sample.rows.labelled], predictions=below)
    margin = z * Mean().fit(design, flags, method).se[0]
    lower, upper = (
        weighted_quantile(sample.predictions, design.on_reference, q)
        for q in np.clip([target.q - margin, target.q + margin], 0, 1)
    )
    return [Estimate(value, (upper - lower) / (2 * z), lower, upper)]


def _why_little(sample: Sample, target: Target, method: Method) -> str:
    rows, known = sample.rows, sample.predictions[: sample.rows.labelled]
    if not rows.unlabelled:
        return "Every row has a label."
    if rows.unlabelled < rows.labelled:
        return f"Only {rows.unlabelled:,} rows have no label, so predictions have little to add."
    if np.ptp(sample.predictions) == 0:
        return "Every row has the same prediction."
    if method.lam is not None:
        return f"λ is fixed at {method.lam:g}. Tuning it may do better."
    if np.ptp(sample.labels) == 0 or np.ptp(known) == 0:
        what = "prediction" if np.ptp(sample.labels) else "label"
        return (
            f"All labelled rows have the same {what}, so they cannot show how good predictions are."
        )
    if (explained := np.corrcoef(sample.labels, known)[0, 1] ** 2) < 2 * _LITTLE:
        return f"The predictions explain only {explained:.0%} of the labels' variance."
    if not isinstance(target, Mean):
        return "The predictions follow the labels, but add little on this target."
    return "There are too few labels, or labelled clusters, to vouch for the predictions."


def answer(
    sample: Sample, target: Target, method: Method, level: float, group: str | None
) -> list[Answer]:
    results = correct(sample, target, method, level)
    alone: list[Any] = [None] * len(results)
    naive: list[Any] = [None] * len(results)
    with suppress(UserError):
        alone = correct(sample, target, replace(method, lam=0), level, check=False)
    with suppress(UserError):
        naive = _taken_as_true(sample, target, level)
    answers = [
        Answer(each[0].name, group, *each) for each in zip(results, alone, naive, strict=True)
    ]
    if max(each.worth or math.inf for each in answers) < (1 + _LITTLE) * sample.rows.labelled:
        note = _why_little(sample, target, method)
        answers = [replace(each, note=note) for each in answers]
    return answers
