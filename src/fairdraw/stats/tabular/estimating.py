"""`estimate`: from tables to answers."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from fairdraw.errors import UserError
from fairdraw.stats.arrays import as_method
from fairdraw.stats.cross_fitting import cross_fit
from fairdraw.stats.equations import FAMILIES
from fairdraw.stats.outcomes import Values, choose_counted, difference
from fairdraw.stats.sample import Mean, Quantile, Root, Sample, Target
from fairdraw.stats.tabular.answers import Answer, answer
from fairdraw.stats.tabular.plots import check_plot, save_plot
from fairdraw.stats.tabular.question import Question
from fairdraw.stats.tabular.reading import Reading, read
from fairdraw.stats.tabular.sheets import Table

log = logging.getLogger(__name__)

# With more groups, each is compared with the first alone.
_MOST_FOR_ALL_PAIRS = 5


def _trained(reading: Reading, values: Values, question: Question) -> Values:
    assert question.cross_fit
    x, count = reading.terms(question.cross_fit)[0], reading.rows.labelled
    x = np.column_stack([x, values.predictions]) if reading.predictions else x
    clusters = reading.rows.clusters
    sides = (None, None) if clusters is None else np.split(clusters, [count])
    found = cross_fit(
        x[:count],
        values.labels,
        x[count:],
        clusters=sides[0],
        unlabelled_clusters=sides[1],
        seed=question.seed,
    )
    predictions = np.concatenate(found)
    return values._replace(predictions=predictions.clip(0, 1) if values.counted else predictions)


def _targets(reading: Reading, question: Question) -> Iterator[tuple[Sample, Target, bool]]:
    """Each with whether 0 is a value worth testing."""

    def sample(values: Values, x: Any = None) -> Sample:
        values = _trained(reading, values, question) if question.cross_fit else values
        return Sample(reading.rows, *values, x)

    outcome = reading.outcomes[0]
    if question.versus:
        systems = [choose_counted(each, question.positive) for each in reading.outcomes]
        names = reading.label, question.versus[0]
        for name, values in zip(names, systems, strict=True):
            yield (own := sample(values)), Mean(f"{name}: {Mean().names(own)[0]}"), False
        yield sample(difference(*systems)), Mean(" − ".join(names)), True
    elif question.formula:
        values = choose_counted(outcome, question.positive)
        family = question.family or ("linear" if values.counted is None else "logistic")
        x, terms = reading.terms(question.formula)
        of = reading.label if values.counted is None else f"{reading.label} = {values.counted}"
        log.info("%s regression of %s.", family.title() if isinstance(family, str) else "A", of)
        yield (
            sample(values, x),
            Root(FAMILIES[family] if isinstance(family, str) else family, terms),
            True,
        )
    elif question.quantile is not None:
        if outcome.classes:
            raise UserError("A quantile needs labels and predictions that are numbers.")
        yield sample(choose_counted(outcome)), Quantile(question.quantile), False
    elif (
        outcome.classes
        and question.positive is None
        and (question.shares or len(outcome.classes.names) > 2)
    ):
        yield from ((sample(values), Mean(), False) for values in outcome.every_class())
    else:
        yield sample(choose_counted(outcome, question.positive)), Mean(), False


def _by_group(
    reading: Reading, sample: Sample, target: Target, question: Question
) -> list[list[Answer]]:
    (names, codes), found = reading.groups(), []
    method = as_method(question.lam, question.interval)
    parts = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    for name, places in zip(names, parts, strict=True):
        try:
            found.append(answer(sample.take(places), target, method, question.level, name))
        except UserError as error:
            log.warning("No estimate for the group %r. %s", name, error)
    if not found:
        raise UserError(f"No group of {question.by!r} has an estimate. Label more rows in each.")
    return found


def _tested(found: Answer, question: Question, zero_matters: bool) -> Answer:
    if (null := 0 if question.null is None and zero_matters else question.null) is None:
        return found
    return replace(found, null=null, p_value=found.corrected.p_value(null, question.alternative))


def answers_to(reading: Reading, question: Question) -> list[Answer]:
    if not reading.rows.labelled:
        raise UserError(
            f"The column {reading.label!r} of {reading.sheets[0].path} has no labels. Label some "
            "random rows: `fairdraw plan --count` draws them."
        )
    found = []
    for sample, target, zero_matters in _targets(reading, question):
        if question.by:
            groups = _by_group(reading, sample, target, question)
        else:
            method = as_method(question.lam, question.interval)
            groups = [answer(sample, target, method, question.level, None)]
        found += [_tested(each, question, zero_matters) for group in groups for each in group]
        few = len(groups) <= _MOST_FOR_ALL_PAIRS
        for first, second in (
            combinations(groups, 2) if few else ((groups[0], g) for g in groups[1:])
        ):
            differences = map(Answer.minus, second, first)
            found += [_tested(each, replace(question, null=0), True) for each in differences]
    return found


def estimate(
    table: Table,
    unlabelled: Table | None = None,
    *,
    plot: str | Path | None = None,
    force: bool = False,
    **options: Any,
) -> list[Answer]:
    """Estimates from a table's labels, corrected by predictions for all its rows.

    Args:
        table: A file, or a Polars or pandas frame. A row with an empty label is unlabelled.
        unlabelled: More rows, whose labels are not read.
        plot: A `.png`, `.svg` or `.pdf` file to draw the answers in.
        options: See `Question`.
    """
    question = Question(**options)
    if plot:
        check_plot(Path(plot), force)
    answers = answers_to(read(table, unlabelled, question), question)
    if plot:
        save_plot(Path(plot), answers)
    return answers
