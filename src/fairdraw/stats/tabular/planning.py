"""`plan`: how many labels are needed, and which rows to label."""

import math
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import polars as pl

from fairdraw.errors import UserError, require_between
from fairdraw.files.table_writer import check_new_table, write_table
from fairdraw.stats.results import z_of
from fairdraw.stats.tabular.answers import Answer
from fairdraw.stats.tabular.columns import outcome_columns
from fairdraw.stats.tabular.estimating import answers_to
from fairdraw.stats.tabular.question import Question
from fairdraw.stats.tabular.reading import open_sheets, read
from fairdraw.stats.tabular.sheets import ROW, TABLE_ROW, Sheet, Table


@dataclass(frozen=True)
class Plan:
    """`needed` labels in all, of which `to_label` are new.

    Attributes:
        target: The one that needs the most, if there are several.
        needed_without_predictions: It may be more than the table has.
    """

    target: str | None
    labelled: int
    needed: int
    to_label: int
    needed_without_predictions: int | None
    seed: int


def _labels_needed(
    pilot: Answer, se: float, labelled: int, size: int, finite: bool
) -> tuple[float, float]:
    """With and without predictions. A variance is residual / labels + explained / rows."""
    alone = pilot.labels_only or pilot.corrected
    unseen = 1 / labelled - 1 / size
    whole = alone.se**2 / (unseen if finite else 1 / labelled)
    floor = 0 if finite else whole / size
    if not math.isfinite(whole + pilot.corrected.se):
        raise UserError(
            f"The pilot is too small to bound the {pilot.target}. Label more with --count."
        )
    residual = max(pilot.corrected.se**2 - floor, 0) / unseen
    if se**2 <= floor:
        raise UserError(
            f"Even labels for all {size:,} rows would leave the {pilot.target} a width of about "
            f"{2 * z_of(pilot.corrected.level) * floor**0.5:.3g}. Ask for less, get more rows, or "
            "pass --target rows if only these rows matter."
        )
    needed = residual / (se**2 - floor + residual / size)
    return needed, whole / (se**2 + finite * whole / size)


def _wanted_se(
    question: Question, width: float | None, effect: float | None, power: float
) -> float:
    if width is not None:
        require_between("--width", width, 1e-100, 1e100)
        return width / (2 * z_of(question.level))
    assert effect is not None
    require_between("--effect", abs(effect), 1e-100, 1e100)
    require_between("--power", power := power / 100 if power > 1 else power, 0.5, 0.9999)
    two_sided = question.alternative == "two-sided"
    z = z_of(question.level) if two_sided else NormalDist().inv_cdf(question.level)
    return abs(effect) / (z + NormalDist().inv_cdf(power))


def _draw(sheet: Sheet, free: pl.Expr, cluster: str | None, count: int, seed: int) -> pl.DataFrame:
    """In random order, so that stopping early still leaves a random sample."""
    unit = sheet.text(cluster) if cluster else pl.col(ROW)
    units = sheet.rows.filter(free).select(unit.alias("unit"))
    found = sheet.collect(units.group_by("unit").len().sort("unit") if cluster else units)
    if count > (size := found["len"].sum() if cluster else len(found)):
        raise UserError(f"{sheet.path} has {size:,} unlabelled rows, fewer than {count:,}.")
    chosen = found[np.random.default_rng(seed).choice(len(found), min(count, len(found)), False)]
    if cluster:
        chosen = chosen.filter(pl.col("len").cum_sum() - pl.col("len") < count)
    rows = sheet.collect(sheet.rows.filter(free & unit.is_in(chosen["unit"].implode())))
    order = unit.replace_strict(chosen["unit"], range(len(chosen)), return_dtype=pl.Int64)
    return rows.sort(order, maintain_order=True) if len(rows) else rows


def _write(out: Path, sheets: list[Sheet], label: str, question: Question, plan: Plan) -> int:
    first, last = sheets[0], sheets[-1]
    labelled = pl.lit(False)
    if first.has(label) and plan.labelled:
        label, labelled = (
            first.find(label),
            outcome_columns([first], label, [], False, False).labels.is_not_null(),
        )
    new = _draw(
        last,
        ~labelled if len(sheets) == 1 else pl.lit(True),
        question.cluster,
        plan.to_label,
        plan.seed,
    )
    if last.has(label):
        new = new.drop(last.find(label))
    new = new.with_columns(pl.col(ROW).alias(TABLE_ROW), pl.lit(None).alias(label))
    old = first.collect(first.rows.filter(labelled))
    if len(sheets) == 1:
        old = old.with_columns(pl.col(ROW).alias(TABLE_ROW))
    rows = pl.concat([new, old] if len(old) else [new], how="diagonal_relaxed").drop(ROW)
    write_table(out, rows.select(TABLE_ROW, pl.exclude(TABLE_ROW)))
    return len(new)


def plan(
    table: Table,
    unlabelled: Table | None = None,
    *,
    width: float | None = None,
    effect: float | None = None,
    power: float = 0.8,
    count: int | None = None,
    out: str | Path | None = None,
    seed: int | None = None,
    force: bool = False,
    **options: Any,
) -> Plan:
    """The labels needed, judged by those that the table has: a pilot.

    Args:
        width: The wanted width of the interval, from end to end.
        effect: Or a distance from the null, to be detected with chance `power`.
        count: Or simply so many new rows, which needs no pilot.
        out: A table of random rows to label, followed by the pilot's. Fill it in, and give it to
            `estimate` with the whole table as `unlabelled`.
        options: See `Question`.
    """
    question = Question(**options)
    if sum(each is not None for each in (width, effect, count)) != 1:
        raise UserError("Give one of --width, --effect and --count.")
    require_between("--count", count, 1, 10**9)
    require_between("--seed", seed, 0, 2**63 - 1)
    if question.weight:
        raise UserError("New rows are drawn with equal chances, which weights would not describe.")
    if out is not None:
        check_new_table(Path(out), [table, unlabelled], force)
    seed = secrets.randbelow(2**31) if seed is None else seed
    if count is not None:
        sheets, label, _ = open_sheets(table, unlabelled, question)
        labelled = 0
        if sheets[0].has(label):
            labels = outcome_columns(sheets[:1], label, [], False, False).labels
            labelled = sheets[0].collect(sheets[0].rows.select(labels.count())).item()
        result = Plan(None, labelled, labelled + count, count, None, seed)
    else:
        se, reading = _wanted_se(question, width, effect, power), read(table, unlabelled, question)
        sheets, label, rows = reading.sheets, reading.label, reading.rows
        if not rows.unlabelled:
            raise UserError("Every row has a label. Give the rest of the rows with --unlabelled.")
        size, answers = rows.labelled + rows.unlabelled, answers_to(reading, question)
        tested = [each for each in answers if each.null is not None] if effect is not None else []
        needed, alone, name = max(
            (*_labels_needed(each, se, rows.labelled, size, rows.finite), each.title)
            for each in tested or answers
        )
        total = min(math.ceil(needed), size)
        result = Plan(
            name, rows.labelled, total, max(0, total - rows.labelled), math.ceil(alone), seed
        )
    if out is not None and result.to_label:
        result = replace(result, to_label=_write(Path(out), sheets, label, question, result))
    return result
