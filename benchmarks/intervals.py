"""How often intervals cover, and how wide they are, beside ppi-python and the labels alone."""

import argparse
import logging
import time
import warnings
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
import ppi_py
from scipy import special
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from verdicts import verdict

from fairdraw import stats
from fairdraw.errors import UserError
from fairdraw.stats.design import Design, Rows
from fairdraw.stats.fits import Method
from fairdraw.stats.means import fit_means
from fairdraw.stats.results import z_of

PARTS = ("proportions", "means", "quantiles", "regression", "differences", "clusters", "tails")
LEAST = {0.9: 0.88, 0.95: 0.935, 0.99: 0.983}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="has inference/*.csv and tables/adult-{train,test}.csv")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--repeats", type=int, default=2000)
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()
rng = np.random.default_rng(args.seed)
warnings.simplefilter("ignore")
logging.disable()


def with_error(hits):
    return f"{np.mean(hits):.1%} ± {np.std(hits) / len(hits) ** 0.5:.1%}"


def binary_judge(found, raised):
    """Says yes to a share `found` of the true yeses, and `raised` of the noes."""
    return lambda y: (rng.random(y.shape, np.float32) < np.where(y, found, raised)).astype(float)


def score_judge(separation):
    return lambda y: special.expit(separation * (y - 0.5) + rng.standard_normal(y.shape))


JUDGES = {
    "useless": binary_judge(0.5, 0.5),
    "always yes": binary_judge(1, 1),
    "80% right": binary_judge(0.8, 0.2),
    "95% right": binary_judge(0.95, 0.05),
    "99% right": binary_judge(0.99, 0.01),
    "perfect": binary_judge(1, 0),
    "misses half": binary_judge(0.5, 0),
    "passes half": binary_judge(1, 0.5),
    "inverted": binary_judge(0.1, 0.9),
    "weak score": score_judge(1.5),
    "strong score": score_judge(5),
}


def draws(rate, judge, labelled, unlabelled, repeats):
    y = rng.random((labelled + unlabelled, repeats), np.float32) < rate
    return y[:labelled].astype(float), JUDGES[judge](y)


def proportion_bounds(y, f):
    """What `stats.mean` computes, for every column at once."""
    return fit_means(Design(Rows(len(y), len(f))), y, f, Method(), binary=True).bounds


def covers(bounds, truth):
    return (bounds[0] <= truth) & (truth <= bounds[1])


def proportion_hits(cell, repeats):
    hits = []
    for _ in range(repeats // 1000):
        bounds = proportion_bounds(*draws(*cell, 1000))
        hits.append([covers(bounds(z_of(level)), cell[0]) for level in LEAST])
    return np.concatenate(hits, 1)


def proportions():
    """The worst cells of a first pass are run afresh, since the least of many is biased low."""
    rates, sizes = (0.01, 0.03, 0.07, 0.15, 0.3, 0.5, 0.8, 0.9, 0.97, 0.99), (20, 30, 50, 100, 300)
    cells = [(p, judge, n, 500) for p, judge, n in product(rates, JUDGES, sizes)]
    cells += [(p, judge, 50, n) for p, judge, n in product(rates[::3], JUDGES, (10, 5000))]
    first = np.array([proportion_hits(cell, args.repeats).mean(1) for cell in cells])
    worst = {cells[index] for index in first.argsort(0)[:8].flat}
    again = {cell: proportion_hits(cell, 10 * args.repeats) for cell in sorted(worst)}
    for index, (level, least) in enumerate(LEAST.items()):
        cell = min(again, key=lambda cell: again[cell][index].mean())
        hits = again[cell][index]
        measured = f"{with_error(hits)} at {cell}; mean {first[:, index].mean():.1%}"
        verdict(
            f"{level:.0%} covers {least:.1%} in {len(cells)} cells", measured, hits.mean() >= least
        )

    ratios, z = [], z_of(0.95)
    for rate, n in product((0.5, 0.9, 0.97), (20, 30, 50, 100, 200)):
        y, f = draws(rate, "95% right", n, 5000, args.repeats)
        ours, share = proportion_bounds(y, f)(z), y.mean(0)
        wilson = 2 * z * np.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
        ratios.append(np.diff(ours, axis=0).mean() / wilson.mean())
        peer = [peer_mean(y[:, i], f[:n, i], f[n:, i]) for i in range(400)]
        print(
            f"  rate {rate}, {n} labels: {with_error(covers(ours, rate))}, {ratios[-1]:.2f} of "
            f"Wilson's width; ppi-python {with_error(covers(np.transpose(peer), rate))}"
        )
    verdict("width at most 0.77 of Wilson's", f"{np.mean(ratios):.3f}", np.mean(ratios) <= 0.77)
    ratios = []
    for rate in (0.5, 0.9, 0.97):
        y, f = draws(rate, "95% right", 2000, 20_000, 100)
        peer = [peer_mean(y[:, i], f[:2000, i], f[2000:, i]) for i in range(100)]
        ratios.append(np.diff(proportion_bounds(y, f)(z), axis=0).mean() / np.diff(peer).mean())
    verdict("within 3% of PPI++ at 2,000 labels", np.round(ratios, 3), max(ratios) <= 1.03)


def peer_mean(*data):
    return np.ravel(ppi_py.ppi_mean_ci(*data, alpha=0.05))


def table(name):
    return pl.read_csv(args.data / f"{name}.csv", infer_schema_length=None)


def pair(name):
    return table(f"inference/{name}").select("label", "prediction").to_numpy().T.astype(float)


def study(name, truth, draw, ours, peer=None, sizes=(50, 100, 500), judged=True):
    """`draw(n)` gives arguments for `ours` and `peer`. Coverage is that of the worst target."""
    truth = np.atleast_1d(truth)
    for n in sizes:
        found, refused = {"ours": [], "alone": [], "peer": []}, 0
        for repeat in range(args.repeats):
            data = draw(n)
            try:
                found["ours"].append([(x.lower, x.upper) for x in np.atleast_1d(ours(*data))])
                if repeat < args.repeats // 10:
                    with suppress(np.linalg.LinAlgError):
                        found["peer"] += [np.reshape(peer(*data), (2, -1)).T] if peer else []
                    found["alone"].append(
                        [(x.lower, x.upper) for x in np.atleast_1d(ours(*data, lam=0))]
                    )
            except UserError:
                refused += len(found["ours"]) + refused == repeat
        hits, widths = {}, {}
        for who, bounds in found.items():
            if bounds:
                each = covers(np.moveaxis(bounds, 2, 0), truth)
                hits[who] = each[:, each.mean(0).argmin()]
                widths[who] = np.nanmedian(np.diff(bounds[: args.repeats // 10], axis=2), 0)
        ratio = (widths["ours"] / widths["peer"]).max() if peer else 0
        gain = (widths["ours"] / widths["alone"]).mean()
        line = f"{with_error(hits['ours'])}; {gain:.2f} of the labels' width"
        line += (
            f"; {ratio:.3f} of ppi-python's, which covers {with_error(hits['peer'])}"
            if peer
            else ""
        )
        line += f"; {refused / args.repeats:.1%} refused" if refused else ""
        if judged:
            met = hits["ours"].mean() >= 0.93 and (n < 500 or ratio <= 1.05)
            verdict(f"{name}, {n} labels", line, met)
        else:
            print(f"      {name}, {n} labels: {line}")


def resampler(y, f, unlabelled=5000):
    def draw(n):
        known, others = rng.integers(len(y), size=n), rng.integers(len(y), size=unlabelled)
        return y[known], f[known], f[others]

    return draw


def adult(outcome):
    """The test table's terms, labels and predictions, by a model fitted on the training table."""
    train, test = table("tables/adult-train"), table("tables/adult-test")
    both = pl.concat([train, test]).with_columns(pl.selectors.string().rank("dense") - 1)
    features, y = (
        both.drop(outcome).to_numpy().astype(float),
        both[outcome].to_numpy().astype(float),
    )
    known, rest = slice(len(train)), slice(len(train), None)
    if outcome == "income":
        model = HistGradientBoostingClassifier(random_state=0).fit(features[known], y[known])
        f = model.predict_proba(features[rest])[:, 1]
    else:
        f = (
            HistGradientBoostingRegressor(random_state=0)
            .fit(features[known], y[known])
            .predict(features[rest])
        )
    terms = both[rest].select(
        pl.lit(1), (pl.col("age") - 40) / 10, pl.col("education-num") - 10, "sex"
    )
    return terms.to_numpy().astype(float), y[rest], f


def means():
    for name in ("imdb", "galaxies", "gene-expression"):
        y, f = pair(name)
        study(f"mean, {name}", y.mean(), resampler(y, f), stats.mean, peer_mean)
    _, y, f = adult("hours-per-week")
    study("mean, adult hours", y.mean(), resampler(y, f), stats.mean, peer_mean)
    cifar = table("inference/cifar10-probabilities")
    y, f = (cifar["label"] == 3).to_numpy().astype(float), cifar["p3"].to_numpy()
    study("share of cats, cifar10", y.mean(), resampler(y, f), stats.mean, peer_mean)


def quantiles():
    def peer(y, f, others, q):
        try:
            return ppi_py.ppi_quantile_ci(y, f, others, q, alpha=0.05, exact_grid=True)
        except IndexError:  # it accepts no value at all
            return np.nan, np.nan

    data = {"gene-expression": pair("gene-expression"), "adult hours": adult("hours-per-week")[1:]}
    for name, q in (("gene-expression", 0.5), ("gene-expression", 0.9), ("adult hours", 0.75)):
        y, f = data[name]
        study(
            f"quantile {q}, {name}",
            np.quantile(y, q, method="inverted_cdf"),
            resampler(y, f, 1000),
            lambda *data, q=q, **options: stats.quantile(*data, q, **options),
            (lambda *data, q=q: peer(*data, q)) if name != "adult hours" else None,
            sizes=(50, 500),
        )


def regression():
    peers = {
        "linear": ppi_py.ppi_ols_ci,
        "logistic": ppi_py.ppi_logistic_ci,
        "poisson": ppi_py.ppi_poisson_ci,
    }
    for family, outcome in (
        ("linear", "hours-per-week"),
        ("linear", "income"),
        ("logistic", "income"),
        ("poisson", "hours-per-week"),
    ):
        x, y, f = adult(outcome)

        def draw(n, x=x, y=y, f=f):
            known, others = rng.integers(len(y), size=n), rng.integers(len(y), size=3000)
            return x[known], y[known], f[known], x[others], f[others]

        study(
            f"{family} regression of {outcome}",
            [each.estimate for each in stats.regression(x, y, f, None, None, family=family)],
            draw,
            lambda *data, family=family, **options: stats.regression(
                *data, family=family, **options
            ),
            lambda *data, family=family: peers[family](*data, alpha=0.05),
            sizes=(40, 100, 500),
        )


def differences():
    for outcome in ("income", "hours-per-week"):
        x, y, f = adult(outcome)
        men, women = ((y[x[:, 3] == sex], f[x[:, 3] == sex]) for sex in (1, 0))

        def peer(first, second):
            (low, high), (other_low, other_high) = peer_mean(*first), peer_mean(*second)
            centre = (low + high - other_low - other_high) / 2
            return centre + np.array([-0.5, 0.5]) * np.hypot(high - low, other_high - other_low)

        study(
            f"men less women, {outcome}",
            men[0].mean() - women[0].mean(),
            lambda n, groups=(men, women): [resampler(*group)(n) for group in groups],
            lambda a, b, **options: stats.mean(*a, **options).minus(stats.mean(*b, **options)),
            peer,
        )


def clusters():
    judged = table("inference/pandalm-judges")
    y, f = ((judged[name] == "model_1").to_numpy().astype(float) for name in ("human", "pandalm"))
    prompts = judged["prompt_id"].to_numpy()
    members = [np.flatnonzero(prompts == each) for each in np.unique(prompts)]

    def draw(n, whole):
        chosen = [members[each] for each in rng.integers(len(members), size=400)]
        rows, names = np.concatenate(chosen), np.repeat(np.arange(400), [*map(len, chosen)])
        known = names < n * len(members) / len(y) if whole else rng.permutation(len(rows)) < n
        return y[rows[known]], f[rows[known]], f[rows[~known]], names[known], names[~known]

    def ours(*data, **options):
        return stats.mean(*data[:3], clusters=data[3], unlabelled_clusters=data[4], **options)

    for whole, name in ((True, "whole prompts"), (False, "random rows")):
        study(f"pandalm, {name} labelled", y.mean(), lambda n, whole=whole: draw(n, whole), ours)


def tails():
    """No target: what becomes of a mean as the tail grows."""
    for spread in (0.5, 1, 2):
        logs = spread * rng.standard_normal(10**6)
        y, f = np.exp(logs), np.exp(0.8 * logs + 0.6 * spread * rng.standard_normal(10**6))
        study(
            f"mean of a log-normal, σ = {spread}",
            y.mean(),
            resampler(y, f),
            stats.mean,
            peer_mean,
            sizes=(50, 500),
            judged=False,
        )


for part in args.parts:
    started = time.perf_counter()
    globals()[part]()
    print(f"({part}: {time.perf_counter() - started:.0f} s)", flush=True)
