"""From tables and a question to arrays, labelled rows first."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from fairdraw.errors import UserError
from fairdraw.files.layout import MISSING
from fairdraw.files.names import natural_key
from fairdraw.stats.arrays import is_finite_target
from fairdraw.stats.design import Codes, Floats, Rows
from fairdraw.stats.outcomes import Outcome
from fairdraw.stats.tabular.columns import OutcomeColumns, outcome_columns
from fairdraw.stats.tabular.formulas import split_formula, term_matrix, terms_of, variables
from fairdraw.stats.tabular.question import Question
from fairdraw.stats.tabular.sheets import ROW, Sheet, Table, without_repeats
from fairdraw.stats.tabular.summaries import summarise

log = logging.getLogger(__name__)

MAX_GROUPS = 10_000
_SUMMARISED_FROM = 1_000_000
_NO_VALUE = "(missing)"
_NO_CATEGORY = [word for word in MISSING if word != "none"]


@dataclass(frozen=True)
class Reading:
    """`frame` has the columns `sheet` and `ROW`, unless it was summarised, and those asked for."""

    sheets: list[Sheet]
    frame: pl.DataFrame
    rows: Rows
    outcomes: list[Outcome]
    label: str
    predictions: list[str]

    def groups(self) -> tuple[list[str], Codes]:
        return _numbered(self.frame["by"], "--by")

    def terms(self, formula: str) -> tuple[Floats, list[str]]:
        terms = terms_of(formula, self.sheets[-1].plain.collect_schema())
        columns = {name: self.frame[f"x {name}"] for name in variables(terms)}
        return term_matrix(terms, columns, len(self.frame))


def _numbered(cells: pl.Series, option: str) -> tuple[list[str], Codes]:
    """Names that differ in letter case alone are one."""
    if cells.n_unique() > MAX_GROUPS:
        raise UserError(f"The column of {option} has over {MAX_GROUPS:,} values. Choose another.")
    spellings = cells.value_counts(name="times").sort(["times", cells.name], descending=True)
    shown: dict[str, str] = {}
    for spelling in spellings[cells.name]:
        shown.setdefault(spelling.casefold(), spelling)
    names = sorted(shown.values(), key=natural_key)
    places = {name.casefold(): index for index, name in enumerate(names)}
    codes = {spelling: places[spelling.casefold()] for spelling in spellings[cells.name]}
    return names, cells.replace_strict(codes, return_dtype=pl.Int64).to_numpy()


def open_sheets(
    table: Table, unlabelled: Table | None, question: Question
) -> tuple[list[Sheet], str, list[str]]:
    """The sheets, and the names of the label's and the predictions' columns."""
    label = (question.formula and split_formula(question.formula)[0]) or question.label
    sheets = [Sheet.open(table, "the table")]
    if unlabelled is not None:
        sheets.append(Sheet.open(unlabelled, "the unlabelled table"))
    trained = question.cross_fit and question.prediction == "prediction"
    names = [] if trained else sheets[-1].expand(question.prediction)
    sheets = [sheet.without_totals([label, *names]) for sheet in sheets]
    if unlabelled is not None:
        if sheets[1].has(label):
            log.info("Any labels in %s are not used.", sheets[1].path)
        sheets = without_repeats(sheets[0], sheets[1], question.id, (names or [ROW])[0])
    return sheets, label, names


def _design_columns(sheet: Sheet, question: Question, labelled: pl.Expr) -> dict[str, pl.Expr]:
    found = {}
    if question.by:
        found["by"] = sheet.text(question.by).fill_null(_NO_VALUE)
    for alias, name in (("strata", question.strata), ("cluster", question.cluster)):
        if name:
            found[alias] = sheet.text(name)
            sheet.refuse(name, found[alias].is_null(), f"is empty. Give every row its {alias}.")
    if name := question.weight:
        found["weight"] = pl.lit(None, pl.Float64)
        if (sheet.has(name) or labelled.meta.root_names()) and (
            weight := sheet.numbers(name)
        ) is not None:
            bad = (labelled & weight.is_null()) | (weight <= 0) | weight.is_infinite()
            sheet.refuse(name, bad, "has no weight above 0. Fill it in, or delete the row.")
            found["weight"] = weight
    for formula in filter(None, (question.formula, question.cross_fit)):
        for name in variables(terms_of(formula, sheet.plain.collect_schema())):
            if (values := sheet.numbers(name, required=False)) is None:
                text = sheet.text(name)
                values = pl.when(~text.str.to_lowercase().is_in(_NO_CATEGORY)).then(text)
                values = values.fill_null(_NO_VALUE)
            found[f"x {name}"] = values
    return found


def _stacked(
    sheets: Sequence[Sheet], outcomes: Sequence[OutcomeColumns], question: Question
) -> pl.LazyFrame:
    parts = []
    for index, sheet in enumerate(sheets):
        labelled = pl.lit(False) if index else outcomes[0].labels.is_not_null()
        chosen = _design_columns(sheet, question, labelled)
        for number, outcome in enumerate(outcomes):
            chosen[f"y{number}"] = pl.lit(None, pl.Float64) if index else outcome.labels
            chosen |= {f"f{number} {k}": f for k, f in enumerate(outcome.predictions[index])}
        rows = sheet.rows
        if question.id and len(sheets) == 1:
            key = sheet.text(question.id)
            known = pl.when(labelled).then(key)
            problem = "repeats among the labelled rows. Keep one, or give it as --cluster."
            sheet.refuse(question.id, known.is_duplicated() & known.is_not_null(), problem)
            ids = sheet.collect(rows.select(known.drop_nulls())).to_series().implode()
            rows = rows.filter(labelled | ~key.is_in(ids).fill_null(False))
        parts.append(rows.select(ROW, sheet=pl.lit(index, pl.UInt8), **chosen))
    return pl.concat(parts, how="vertical_relaxed")


def read(
    table: Table, unlabelled: Table | None, question: Question, every_row: bool = False
) -> Reading:
    """Unless `every_row` is needed, a large table's unlabelled rows are summarised as they pass."""
    sheets, label, names = open_sheets(table, unlabelled, question)
    as_classes = question.shares or question.positive is not None
    systems = [(label, names)]
    if question.versus:
        systems.append((question.versus[0], sheets[-1].expand(question.versus[1])))
    columns = [
        outcome_columns(sheets, *system, as_classes, question.fill_missing) for system in systems
    ]
    if question.versus:
        lone = columns[0].labels.is_null() != columns[1].labels.is_null()
        problem = f"or {label!r} is empty. Label both systems in a row, or neither."
        sheets[0].refuse(question.versus[0], lone, problem)
    stacked, last = _stacked(sheets, columns, question), sheets[-1]
    known = last.collect(stacked.filter(pl.col("y0").is_not_null()))
    rest = stacked.filter(pl.col("y0").is_null())
    by_row = (question.quantile, question.formula, question.cross_fit, question.versus)
    every_row |= any(each is not None for each in (*by_row, question.weight, question.cluster))
    if (
        not every_row
        and len(names) == 1
        and last.collect(last.rows.select(pl.len())).item() > _SUMMARISED_FROM
    ):
        others = summarise(last, rest, columns[0].coded)
        frame = pl.concat([known.with_columns(count=pl.lit(1.0)), others], how="diagonal_relaxed")
    else:
        frame = _complete(pl.concat([known, last.collect(rest)]))
    rows = _rows(frame, question, sheets)
    outcomes = [_outcome(frame, number, each, rows.labelled) for number, each in enumerate(columns)]
    return Reading(sheets, frame, rows, outcomes, label, names)


def _complete(frame: pl.DataFrame) -> pl.DataFrame:
    for name in (each for each in frame.columns if each.startswith("x ")):
        if gaps := frame[name].null_count():
            log.warning("Left out %d rows that have no number for %r.", gaps, name[2:])
            frame = frame.filter(frame[name].is_not_null())
    return frame


def _rows(frame: pl.DataFrame, question: Question, sheets: Sequence[Sheet]) -> Rows:
    labelled = frame["y0"].count()
    rows = Rows(labelled, len(frame), finite=is_finite_target(question.target))
    if "count" in frame:
        rows = replace(rows, counts=frame["count"].to_numpy())
    if question.strata:
        rows = replace(rows, strata=_numbered(frame["strata"], "--strata")[1])
    if question.cluster:
        rows = replace(rows, clusters=frame["cluster"].rank("dense").to_numpy().astype(np.intp))
    if question.weight:
        weights = frame["weight"].drop_nulls().to_numpy()
        if labelled < len(weights) < len(frame):
            sheet, row = frame.filter(pl.col("weight").is_null()).select("sheet", ROW).row(0)
            raise UserError(
                f"In data row {row} of {sheets[sheet].path}, the column {question.weight!r} is "
                "empty. Give weights to all unlabelled rows, or to none."
            )
        rows = replace(rows, weights=weights)
    return rows


def _outcome(frame: pl.DataFrame, number: int, columns: OutcomeColumns, labelled: int) -> Outcome:
    predictions = frame.select(pl.selectors.starts_with(f"f{number} ")).to_numpy()
    predictions = predictions[:, 0] if predictions.shape[1] == 1 else predictions
    labels = frame[f"y{number}"][:labelled].to_numpy()
    return Outcome(labels, predictions, columns.classes, columns.coded)
