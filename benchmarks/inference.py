"""The speed of prediction-powered estimates beside ppi-python, and of the command."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path
from statistics import median

from processes import run
from verdicts import verdict

LABELLED, ROWS, TERMS = 1000, 1_000_000, 6
MAKE_TABLES = """
import sys, polars as pl
for name, rows in (("small.csv", 5000), ("large.csv", 10**7), ("huge.parquet", 10**8)):
    part = pl.LazyFrame({"b": range(1000)})
    row = pl.col("a") * 1000 + pl.col("b")
    table = pl.LazyFrame({"a": range(rows // 1000)}).join(part, how="cross")
    chance, luck = (row.hash(seed) / 2.0**64 for seed in (0, 1))
    label = pl.when(row % (rows // 200) == 0).then((luck < chance).cast(pl.Int8))
    table = table.select(label=label, prediction=chance)
    (table.sink_csv if name.endswith("csv") else table.sink_parquet)(f"{sys.argv[1]}/{name}")
"""

with tempfile.TemporaryDirectory() as folder:
    subprocess.run([sys.executable, "-c", MAKE_TABLES, folder], check=True)
    seconds = median(run("estimate", Path(folder, "small.csv"))[0] for _ in range(7))
    verdict("a small CSV in under 1 s", f"{seconds:.2f} s", seconds < 1)
    print(
        "10 million CSV rows: {:.1f} s, {:.0f} MB".format(
            *run("estimate", Path(folder, "large.csv"))
        )
    )
    seconds, megabytes = run("estimate", Path(folder, "huge.parquet"))
    verdict(
        "100 million Parquet rows in 2 GB", f"{megabytes:.0f} MB, {seconds:.0f} s", megabytes < 2000
    )


def timed(work):
    """Warm seconds, and the peak megabytes of NumPy's arrays."""
    work()
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return median(seconds), peak / 1e6


def race(name, ours, theirs):
    (mine, my_peak), (peer, peer_peak) = timed(ours), timed(theirs)
    measured = f"{mine:.3f} s, {my_peak:.0f} MB against {peer:.3f} s, {peer_peak:.0f} MB"
    verdict(f"{name}, 2x ppi-python", f"{measured}: {peer / mine:.1f}x", peer >= 2 * mine)


def in_python():
    # Imported late, since a child's peak memory starts from its parent's.
    import numpy as np
    import ppi_py

    from fairdraw import stats

    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(ROWS), rng.standard_normal((ROWS, TERMS - 1))])
    linear = x @ np.linspace(0.5, -0.5, TERMS)
    for family, peer, y in (
        ("linear", ppi_py.ppi_ols_ci, linear + rng.standard_normal(ROWS)),
        ("logistic", ppi_py.ppi_logistic_ci, 1.0 * (rng.logistic(linear) > 0)),
        ("poisson", ppi_py.ppi_poisson_ci, 1.0 * rng.poisson(np.exp(linear))),
    ):
        f = np.where(rng.random(ROWS) < 0.8, y, rng.permutation(y))
        data = x[:LABELLED], y[:LABELLED], f[:LABELLED], x[LABELLED:], f[LABELLED:]
        race(
            f"{family} regression on a million rows",
            lambda data=data, family=family: stats.regression(*data, family=family),
            lambda data=data, peer=peer: peer(*data, alpha=0.05),
        )
    y = linear + rng.standard_normal(ROWS)
    for lam in (None, 1):  # ppi-python would need 80 GB for a million rows
        race(
            f"a median with λ = {lam}, on a million rows against its 20,000",
            lambda lam=lam: stats.quantile(y[:LABELLED], *np.split(linear, [LABELLED]), lam=lam),
            lambda: ppi_py.ppi_quantile_ci(
                y[:LABELLED], *np.split(linear[:20_000], [LABELLED]), 0.5
            ),
        )


in_python()
