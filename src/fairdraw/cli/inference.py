"""The commands `predict`, `estimate`, `plan` and `conformal`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fairdraw.cli.options import AsJson, Device, Force
from fairdraw.cli.output import progress_bar, show

Table = Annotated[
    Path, Argument(metavar="TABLE", help="A row with an empty label counts as unlabelled.")
]
Unlabelled = Annotated[
    Path | None, Option("--unlabelled", "--unlabeled", metavar="TABLE", help="More rows.")
]
Label = Annotated[str, Option(metavar="COL", help="The true labels.")]
Prediction = Annotated[
    list[str] | None,
    Option(metavar="COL", help="Default: prediction. For class probabilities, repeat, or 'p_*'."),
]
Positive = Annotated[str | None, Option("--class", help="The class to count.")]
Shares = Annotated[bool, Option("--shares", help="Treat numbers as classes: each one's share.")]
Quantile = Annotated[float | None, Option(help="Estimate this quantile, such as 0.5.")]
Formula = Annotated[str | None, Option(help="Estimate a regression, such as 'age + sex'.")]
Family = Annotated[
    str | None, Option(help="linear, logistic or poisson. Default: logistic for two classes.")
]
By = Annotated[str | None, Option(metavar="COL", help="Treat each group on its own.")]
Versus = Annotated[
    tuple[str, str] | None,
    Option(metavar="LABEL PREDICTION", help="Compare with a second system on the same rows."),
]
Strata = Annotated[str | None, Option(metavar="COL", help="Parts labelled at different rates.")]
Cluster = Annotated[str | None, Option(metavar="COL", help="Rows that are not independent.")]
Id = Annotated[str | None, Option("--id", metavar="COL", help="Rows with one id count once.")]
FillMissing = Annotated[
    bool, Option("--fill-missing", help="Give missing predictions a neutral value.")
]
Level = Annotated[float, Option(help="The confidence, such as 0.95.")]
Target = Annotated[str, Option(help="population, behind the table; or rows, the table's own.")]
Alternative = Annotated[str, Option(help="two-sided, greater or less.")]


def _question(arguments: dict[str, Any], *others: str) -> dict[str, Any]:
    """A command's arguments, less `others` and those left unset, as its function's options."""
    return {
        name: value
        for name, value in arguments.items()
        if name not in ("as_json", *others) and value not in (None, [])
    }


def estimate(
    table: Table,
    label: Label = "label",
    prediction: Prediction = None,
    unlabelled: Unlabelled = None,
    positive: Positive = None,
    shares: Shares = False,
    quantile: Quantile = None,
    formula: Formula = None,
    family: Family = None,
    by: By = None,
    versus: Versus = None,
    weight: Annotated[str | None, Option(metavar="COL", help="Sampling weights.")] = None,
    strata: Strata = None,
    cluster: Cluster = None,
    id: Id = None,
    cross_fit: Annotated[
        str | None, Option(metavar="TERMS", help="Train a predictor on the labels, from these.")
    ] = None,
    fill_missing: FillMissing = False,
    level: Level = 0.95,
    lam: Annotated[
        float | None, Option("--lambda", help="A fixed weight for predictions. Default: tuned.")
    ] = None,
    interval: Annotated[str, Option(help="default, or normal for the textbook's.")] = "default",
    target: Target = "population",
    null: Annotated[float | None, Option(help="Give p-values against this value.")] = None,
    alternative: Alternative = "two-sided",
    plot: Annotated[Path | None, Option(help="Draw the answers in a .png, .svg or .pdf.")] = None,
    seed: Annotated[int, Option(help="For the folds of --cross-fit.")] = 0,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Estimate from many predictions and a few labels, with a valid interval."""
    options = _question(locals())
    from fairdraw.stats import tabular

    for each in tabular.estimate(**options):
        show(as_json, each.as_dict(), each.describe())


def plan(
    table: Table,
    width: Annotated[float | None, Option(help="The wanted width, from end to end.")] = None,
    effect: Annotated[float | None, Option(help="Or a distance from the null to detect.")] = None,
    power: Annotated[float, Option(help="The chance of detecting --effect.")] = 0.8,
    count: Annotated[int | None, Option(help="Or so many new rows, with no pilot.")] = None,
    out: Annotated[Path | None, Option(metavar="TABLE", help="The rows to label.")] = None,
    label: Label = "label",
    prediction: Prediction = None,
    unlabelled: Unlabelled = None,
    positive: Positive = None,
    shares: Shares = False,
    quantile: Quantile = None,
    formula: Formula = None,
    family: Family = None,
    by: By = None,
    versus: Versus = None,
    strata: Strata = None,
    cluster: Cluster = None,
    id: Id = None,
    fill_missing: FillMissing = False,
    level: Level = 0.95,
    target: Target = "population",
    alternative: Alternative = "two-sided",
    seed: Annotated[int | None, Option(help="Default: a new one, which is printed.")] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Say how many labels are needed, and draw the rows to label."""
    options = _question(locals())
    from fairdraw.stats import tabular

    found, lines = tabular.plan(**options), []
    if found.target:
        lines.append(
            f"The {found.target} needs about {found.needed:,} labels, and has {found.labelled:,}. "
            f"Without predictions it would need {found.needed_without_predictions:,}."
        )
    written = out if found.to_label else None
    if written:
        again = shlex.join(
            ["fairdraw", "estimate", str(out), "--unlabelled", str(unlabelled or table)]
        )
        lines.append(
            f"Wrote {found.to_label:,} random rows to {out} (seed {found.seed}). Fill in their "
            f"labels, and run this with your other options:\n{again}"
        )
    elif found.to_label:
        lines.append(f"Pass --out to draw {found.to_label:,} rows to label.")
    show(as_json, vars(found) | {"out": written}, "\n".join(lines))


def conformal(
    table: Table,
    label: Label = "label",
    prediction: Prediction = None,
    unlabelled: Unlabelled = None,
    by: By = None,
    per_class: Annotated[
        bool, Option("--per-class", help="Keep the level for each true class.")
    ] = False,
    id: Id = None,
    level: Level = 0.95,
    out: Annotated[
        Path | None, Option(metavar="TABLE", help="The rows with their results. Default: print.")
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Give each unlabelled row an interval, or a set of classes, that holds its label."""
    options = _question(locals())
    from fairdraw.cli.answers import describe_cutoff, describe_row
    from fairdraw.stats import tabular

    found = tabular.conformal(**options)
    rows = [] if out else found.results.iter_rows(named=True)
    for row in rows:
        show(as_json, row, describe_row(row))
    for each in found.cutoffs:
        sentence = describe_cutoff(each, found.level, "set" in found.results)
        if out or found.results.is_empty():
            show(as_json, each._asdict() | {"level": found.level}, sentence)
        else:
            print(sentence, file=sys.stderr)
    if out:
        print(f"Wrote {len(found.results):,} rows to {out}.", file=sys.stderr)


def predict(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A text classifier, or a causal model to ask.")
    ],
    table: Annotated[Path, Argument(metavar="TABLE", help="A table of texts.")],
    out: Annotated[Path, Option(metavar="TABLE", help="The table with its predictions.")],
    text: Annotated[
        str, Option("--text", "--column", metavar="COL", help="The column of texts.")
    ] = "text",
    question: Annotated[
        str | None, Option(help="A yes/no question, or a whole prompt with {text} in it.")
    ] = None,
    positive: Annotated[
        str | None, Option("--class", help="The classifier's class whose probability to give.")
    ] = None,
    batch_size: Annotated[int, Option(help="Texts that share a pass.")] = 16,
    resume: Annotated[bool, Option("--resume", help="Keep the rows that are done.")] = False,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Add a column of a model's predictions to a table of texts."""
    options = _question(locals())
    from fairdraw import language

    with progress_bar() as report:
        done = language.predict(**options, report=report)
    show(
        as_json,
        vars(done) | {"out": out},
        f"Wrote {out}: {done.rows:,} new rows in {done.seconds:.1f} s, and {done.resumed:,} kept. "
        f"The column `prediction` is {done.meaning}.",
    )
