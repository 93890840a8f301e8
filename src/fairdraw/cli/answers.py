"""Conformal results in words."""

import math
from collections.abc import Mapping
from typing import Any

from fairdraw.stats.conformal import Cutoff


def describe_cutoff(cutoff: Cutoff, level: float, of_sets: bool) -> str:
    if math.isinf(cutoff.threshold):
        rule = "unbounded"
    elif of_sets:
        rule = f"sets hold each class of probability {1 - cutoff.threshold:.4g} or more"
    else:
        rule = f"prediction ± {cutoff.threshold:.6g}"
    names = "".join(f"{each}, " for each in (cutoff.group, cutoff.label) if each is not None)
    return f"{names}{100 * level:g}% from {cutoff.rows:,} calibration rows: {rule}"


def describe_row(row: Mapping[str, Any]) -> str:
    result = ", ".join(row["set"]) if "set" in row else f"{row['lower']:.6g} to {row['upper']:.6g}"
    return f"row {row['table_row']}: {result}"
