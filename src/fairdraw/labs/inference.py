"""Bias and efficiency of prediction-powered means, for Y = 2 + X + η and f(X) = b + cX."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.stats import norm

from fairdraw import stats
from fairdraw.errors import require_between
from fairdraw.labs.report import Check, Report

TITLE = "Inference lab: biased predictions, valid intervals"
TRUTH = 2
LABELS, PREDICTIONS, PLAIN, BEST, TUNED = (
    "labels only", "predictions only", "plain PPI", "best fixed weight", "fairdraw's default",
)  # fmt: skip
# Made up for this page: a review, a model's guess that it is positive, and the truth.
REVIEWS = (
    ("Arrived early and works well.", 1, 1),
    ("Great, another charger that melts.", 1, 0),
    ("Stopped working in a week.", 0, 0),
    ("Not bad at all.", 0, 1),
    ("Exactly what I needed.", 1, 1),
    ("Lovely colour, shame about the rest.", 1, 0),
    ("I would buy it again.", 1, 1),
    ("The seams came apart.", 0, 0),
)


@dataclass(frozen=True)
class Parameters:
    """The first case; the others change one thing each. `noise` is the spread of η."""

    offset: float = 2.3
    slope: float = 0.9
    labelled: int = 200
    unlabelled: int = 5000
    noise: float = 0.6
    repeats: int = 1000
    level: float = 0.95

    def __post_init__(self) -> None:
        require_between("--offset", self.offset, -1000, 1000)
        require_between("The size of --slope", abs(self.slope), 0.001, 100)
        require_between("--labelled", self.labelled, 5, 400_000)
        require_between("--unlabelled", self.unlabelled, 5, 1_000_000)
        require_between("--noise", self.noise, 0.001, 100)
        require_between("--repeats", self.repeats, 20, 100_000)
        require_between("--level", self.level, 0.5, 0.9999)

    @property
    def best_weight(self) -> float:
        return 1 / self.slope / (1 + self.labelled / self.unlabelled)

    def spread(self, weight: float) -> float:
        """Of the mean label plus `weight` times the gap between the two mean predictions."""
        scaled = weight * self.slope
        residual = (1 - scaled) ** 2 + self.noise**2
        return (residual / self.labelled + scaled**2 / self.unlabelled) ** 0.5

    def law(self, method: str) -> tuple[float, float]:
        """An estimator's bias and spread. Tuning reaches the best weight's only in the limit."""
        if method == PREDICTIONS:
            return self.offset - TRUTH, abs(self.slope) / self.unlabelled**0.5
        return 0, self.spread({LABELS: 0, PLAIN: 1}.get(method, self.best_weight))


@contextmanager
def no_notices() -> Iterator[None]:
    """Among thousands of random samples, a few look as if they were not random."""
    log = logging.getLogger("fairdraw.stats")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def estimate(
    method: str, case: Parameters, y: np.ndarray, f: np.ndarray, others: np.ndarray
) -> stats.Estimate:
    if method in (LABELS, PREDICTIONS):
        values = y if method == LABELS else others
        return stats.Estimate.normal(
            values.mean(), values.std(ddof=1) / len(values) ** 0.5, case.level
        )
    if method == TUNED:
        return stats.mean(y, f, others, level=case.level)
    weight = 1 if method == PLAIN else case.best_weight
    return stats.mean(y, f, others, level=case.level, lam=weight, interval="normal")


def simulate(
    name: str, case: Parameters, methods: list[str], rng: np.random.Generator
) -> list[dict[str, Any]]:
    found: dict[str, list[tuple[float, float, bool]]] = {method: [] for method in methods}
    for _ in range(case.repeats):
        x = rng.standard_normal(case.labelled + case.unlabelled)
        y = TRUTH + x[: case.labelled] + rng.normal(0, case.noise, case.labelled)
        for method in methods:
            each = estimate(
                method, case, y, *np.split(case.offset + case.slope * x, [case.labelled])
            )
            found[method].append((each.estimate, each.se, each.lower <= TRUTH <= each.upper))
    rows, z = [], norm.ppf((1 + case.level) / 2)
    for method, results in found.items():
        (values, ses, covered), (bias, spread) = np.array(results).T, case.law(method)
        rows.append(
            {
                "case": name,
                "method": method,
                "bias": Check.mean(bias, values - TRUTH),
                "standard deviation": Check.spread(spread, values),
                "mean standard error": Check.mean(spread, ses),
                "coverage": Check.share(
                    norm.cdf(z - bias / spread) - norm.cdf(-z - bias / spread), covered
                ),
            }
        )
    return rows


def tabulate(
    report: Report,
    name: str,
    cases: dict[str, Parameters],
    methods: list[str],
    rng: np.random.Generator,
) -> None:
    rows = [row for each in cases.items() for row in simulate(*each, methods, rng)]
    for shown in (("bias", "standard deviation"), ("mean standard error", "coverage")):
        report.table(name, [{key: row[key] for key in ("case", "method", *shown)} for row in rows])


def introduce(report: Report, case: Parameters) -> None:
    residuals = [label - guess for _, guess, label in REVIEWS]
    report.section(
        "Correcting a model by its residuals",
        f"""Say a model calls 72% of a great many reviews positive. On eight made-up reviews with
        known labels, label less prediction averages {np.mean(residuals):+.3f}. Prediction-powered
        inference (PPI) adds that to the 72%, which gives {0.72 + np.mean(residuals):.1%}. The
        spread of the residuals says how sure the correction is: with eight, hardly at all.""",
    )
    with report.figure("Each review's residual, and their mean.") as (axes,):
        axes.barh([text for text, *_ in REVIEWS], residuals, color="tab:orange")
        axes.plot(residuals, range(len(REVIEWS)), "o", color="tab:orange")
        axes.axvline(np.mean(residuals), color="k", linestyle=":")
        axes.set(xlabel="label − prediction", xticks=[-1, 0, 1], ylim=(len(REVIEWS) - 0.5, -0.5))
    report.section(
        "1. Three estimators",
        f"""X is standard normal, Y = 2 + X + η with η of spread {case.noise}, and the predictor is
        f(X) = b + cX. The target is the mean of Y, which is 2. There are n labelled rows and N with
        predictions only. At first b = {case.offset}, c = {case.slope}, n = {case.labelled:,} and
        N = {case.unlabelled:,}.""",
    )
    with report.figure("The estimators' laws, from theory. The truth is dotted.") as (axes,):
        for method in (LABELS, PREDICTIONS, PLAIN):
            bias, spread = case.law(method)
            x = TRUTH + bias + spread * np.linspace(-4, 4, 200)
            axes.plot(x, norm.pdf(x, TRUTH + bias, spread), label=method)
        axes.axvline(TRUTH, color="k", linestyle=":")
        axes.set(xlabel="estimate", ylabel="density")


def show_losses(report: Report, case: Parameters, rng: np.random.Generator) -> None:
    report.section(
        "3. Where plain PPI loses to the labels",
        """Plain PPI has the variance ((1 − c)² + Var η)/n + c²/N, and the labels alone (1 + Var
        η)/n. So it loses if c < 0 or c > 2/(1 + n/N): when predictions run the wrong way, are far
        too large, or are too few. Weighting them by λ = 1/(c (1 + n/N)) is best, and never loses.
        That λ needs the true law, so fairdraw's default estimates it from the rows, and its
        interval allows for that.""",
    )
    cases = {
        "c = 2.5": replace(case, slope=2.5),
        "c = 1, N = n/2": replace(case, slope=1, unlabelled=max(5, case.labelled // 2)),
    }
    methods = [LABELS, PLAIN, BEST, TUNED]
    tabulate(report, "losses", cases, methods, rng)
    with report.figure("The standard deviation by the slope, from theory.") as (axes,):
        others = [replace(case, slope=slope) for slope in np.linspace(-0.975, 2.975, 80)]
        for method in methods[:3]:
            axes.plot([x.slope for x in others], [x.law(method)[1] for x in others], label=method)
        axes.set(xlabel="slope c", ylabel="standard deviation", ylim=0)


def run(report: Report, chosen: Parameters, seed: int) -> None:
    rng = np.random.default_rng(seed)
    introduce(report, chosen)
    changes: list[dict[str, Any]] = [
        {"offset": 2},
        {"offset": 3},
        {"slope": 0.3},
        {"labelled": max(5, chosen.labelled // 4)},
        {"unlabelled": max(5, chosen.unlabelled // 10)},
    ]
    letters = {"offset": "b", "slope": "c", "labelled": "n", "unlabelled": "N"}
    cases = {"first": chosen} | {
        f"{letters[k]} = {v:,}": replace(chosen, **x) for x in changes for k, v in x.items()
    }
    report.section(
        "2. Changing one thing at a time",
        f"""Each case draws new data {chosen.repeats:,} times. Theory's standard error and coverage
        are those of a known variance, so with few labels an estimated one falls a little short.""",
    )
    with no_notices():
        methods = [LABELS, PREDICTIONS, PLAIN]
        tabulate(report, "cases", cases, methods, rng)
        show_losses(report, chosen, rng)
    report.section(
        "4. Why the offset biases, and the residuals decide precision",
        """The mean prediction estimates b, so its bias is b − 2. More unlabelled rows only narrow
        its interval round the wrong value. PPI adds the mean of Y − f(X) = (2 − b) + (1 − c) X + η,
        in which b is a constant: it cancels the bias and adds no variance, so the rows for b = 2
        and b = 3 differ by chance alone. What does vary is (1 − c) X + η. A predictor helps by
        following the differences between rows, and not by being right on average.""",
    )
