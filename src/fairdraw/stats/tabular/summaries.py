"""A few rows with counts that stand in for any number of unlabelled ones, in a mean."""

import polars as pl

from fairdraw.stats.tabular.sheets import Sheet


def summarise(sheet: Sheet, rows: pl.LazyFrame, coded: bool) -> pl.DataFrame:
    """In each group and stratum, the predictions keep their count, mean, variance and range.

    Three values can do that: the least, the mean and the greatest.
    """
    name = "f0 0"
    keys = [each for each in ("by", "strata") if each in rows.collect_schema()]
    if coded:
        return sheet.collect(rows.group_by(*keys, name).agg(count=pl.len().cast(pl.Float64)))
    f = pl.col(name)
    moments = {"n": pl.len(), "mid": f.mean(), "var": f.var(0), "low": f.min(), "high": f.max()}
    found = sheet.collect(rows.group_by(keys).agg(**moments) if keys else rows.select(**moments))
    n, mid, var, low, high = map(pl.col, moments)
    lows, highs = (
        pl.when((low < mid) & (mid < high)).then(n * var / (gap * (high - low))).otherwise(0.0)
        for gap in (mid - low, high - mid)
    )
    parts = [
        found.select(*keys, value.alias(name), count=count)
        for value, count in ((low, lows), (mid, n - lows - highs), (high, highs))
    ]
    return pl.concat(parts).filter(pl.col("count") > 1e-9)
