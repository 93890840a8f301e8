"""Estimates and conformal results in words."""

import math
from collections.abc import Mapping
from typing import Any

from fairdraw.stats.conformal import Cutoff
from fairdraw.stats.tabular import Answer


def describe(answer: Answer) -> str:
    result = answer.corrected
    # Two digits of the standard error are as many as mean anything.
    scale = result.se if 0 < result.se < math.inf else abs(result.estimate) / 100 or 1
    digits = min(15, max(0, 1 - math.floor(math.log10(scale))))
    lines = [
        f"{answer.title}: {result.labelled:,} labelled rows, {result.unlabelled:,} unlabelled",
        f"  {'':18}{'estimate':>12}   {100 * result.level:g}% interval",
    ]
    for name, each, remark in (
        ("labels only", answer.labels_only, ""),
        ("predictions only", answer.predictions_only, "   (not valid: may be biased)"),
        ("corrected", result, ""),
    ):
        if each:
            estimate, lower, upper = (
                f"{x:,.{digits}f}" for x in (each.estimate, each.lower, each.upper)
            )
            lines.append(f"  {name:18}{estimate:>12}   {lower} to {upper}{remark}")
    if answer.p_value is not None:
        lines.append(f"  p = {answer.p_value:.2g} against {answer.null:g}.")
    if (worth := answer.worth) is not None:
        more = round(worth) - result.labelled
        gain = f"were worth {more:,} more labels" if more > 0 else "added nothing"
        lines.append(f"  The predictions {gain}. {answer.note or ''}".rstrip())
    return "\n".join(lines) + "\n"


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
