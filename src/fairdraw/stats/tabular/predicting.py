"""`conformal`: an interval or a set for each unlabelled row of a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from fairdraw.errors import UserError
from fairdraw.files.table_writer import beside, check_new_table, write_table
from fairdraw.stats.classes import Classes
from fairdraw.stats.conformal import Cutoff, Groups, intervals_for, sets_for
from fairdraw.stats.means import is_binary
from fairdraw.stats.outcomes import Outcome
from fairdraw.stats.tabular.question import Question
from fairdraw.stats.tabular.reading import read
from fairdraw.stats.tabular.sheets import ROW, Table


@dataclass(frozen=True)
class ConformalTable:
    """`results` has `lower` and `upper`, or `set` and `set_size`, for each of the `inputs`."""

    inputs: pl.DataFrame
    results: pl.DataFrame
    cutoffs: list[Cutoff]
    level: float


def conformal(
    table: Table,
    unlabelled: Table | None = None,
    *,
    label: str = "label",
    prediction: str | Sequence[str] = "prediction",
    by: str | None = None,
    per_class: bool = False,
    id: str | None = None,
    level: float = 0.95,
    out: str | Path | None = None,
    force: bool = False,
) -> ConformalTable:
    """Calibrate on the labelled rows, and predict for the others.

    Labels that are classes, or 0 and 1, get sets; other numbers get intervals.

    Args:
        prediction: One column, or one for each class's probability.
        by, per_class: Keep the level within each group, and for each true class.
        out: A table of the unlabelled rows with their results.
    """
    question = Question(label=label, prediction=prediction, by=by, id=id, level=level)
    if out is not None:
        check_new_table(Path(out), [table, unlabelled], force)
    reading = read(table, unlabelled, question, every_row=True)
    outcome, count = reading.outcomes[0], reading.rows.labelled
    if not count:
        raise UserError(f"The column {label!r} has no labels to calibrate on. Label some rows.")
    groups = (
        Groups(*reading.groups()) if by else Groups([None], np.zeros(reading.rows.size, np.intp))
    )
    chances = 0 <= outcome.predictions.min() <= outcome.predictions.max() <= 1
    if not outcome.classes and is_binary(outcome.labels) and chances:
        outcome = Outcome(outcome.labels, outcome.predictions, Classes([0, 1]))
    if outcome.classes:
        sets = sets_for(outcome, groups, question.level, per_class)
        members = pl.Series("set", sets.sets, pl.List(pl.String))
        results, cutoffs = (
            pl.DataFrame([members, members.list.len().alias("set_size")]),
            sets.cutoffs,
        )
    elif per_class:
        raise UserError("--per-class needs classes, and these labels are numbers. Use --by.")
    else:
        found = intervals_for(outcome, groups, question.level)
        results, cutoffs = pl.DataFrame({"lower": found.lower, "upper": found.upper}), found.cutoffs
    wanted = reading.frame[count:]
    parts = [
        sheet.collect(
            sheet.rows.filter(pl.col(ROW).is_in(wanted.filter(sheet=index)[ROW].implode()))
        )
        for index, sheet in enumerate(reading.sheets)
    ]
    inputs = pl.concat([part for part in parts if len(part)] or parts[:1], how="diagonal_relaxed")
    results, inputs = results.insert_column(0, inputs[ROW].alias("table_row")), inputs.drop(ROW)
    if out is not None:
        write_table(Path(out), beside(inputs, results.drop("table_row")))
    return ConformalTable(inputs, results, cutoffs, question.level)
