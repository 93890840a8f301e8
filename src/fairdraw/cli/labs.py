"""The command `lab`, with the options of each lab."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option, Typer

from fairdraw.cli.options import AsJson, Force
from fairdraw.cli.output import claiming, show
from fairdraw.errors import UserError

app = Typer(no_args_is_help=True, help="Check a method against its theory, and write a report.")

Out = Annotated[Path | None, Option(help="The HTML report. Default: a new NAME-lab.html.")]
Repeats = Annotated[int | None, Option(help="Independent repeats of each simulation.")]
_LISTS = {
    "signals": float,
    "sizes": int,
    "freedom": int,
    "target": float,
    "draft": float,
    "lengths": int,
    "tables": int,
}


def _run(name: str, out: Path | None, as_json: bool, **options: Any) -> None:
    from fairdraw.files.atomic import free_name
    from fairdraw.labs import lab

    for key in (key for key in _LISTS if options.get(key) is not None):
        try:
            options[key] = [*map(_LISTS[key], re.split(r"[,;\s]+", options[key].strip()))]
        except ValueError as error:
            what = "whole numbers" if _LISTS[key] is int else "numbers"
            raise UserError(
                f"--{key} takes {what} between commas, not {options[key]!r}."
            ) from error
    result = lab(name, out := out or free_name(f"{name}-lab", ".html"), **options)
    for finding in result.findings if as_json else ():
        show(True, {"lab": name, "out": out} | vars(finding), "")
    if not as_json:
        print(f"Wrote {out} in {result.seconds:.0f} s.")


@app.command()
@claiming
def diffusion(
    out: Out = None,
    signals: Annotated[
        str | None, Option(help="Where to fit splines. Default: 0.1,0.3,0.8.")
    ] = None,
    sizes: Annotated[str | None, Option(help="Their sample sizes. Default: 250,1000,4000.")] = None,
    freedom: Annotated[
        str | None, Option(help="Their degrees of freedom. Default: 2,4,8,12,24.")
    ] = None,
    repeats: Repeats = None,
    samples: Annotated[int | None, Option(help="Paths each way. Default: 10000.")] = None,
    batches: Annotated[int | None, Option(help="To split them into. Default: 20.")] = None,
    steps: Annotated[int | None, Option(help="The schedule's length. Default: 1000.")] = None,
    last_beta: Annotated[float | None, Option(help="Its last β. Default: 0.02.")] = None,
    seed: int = 0,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Noising, spline regression and reverse generation on two peaks."""
    _run("diffusion", **locals())


@app.command()
@claiming
def speculative(
    out: Out = None,
    target: Annotated[str | None, Option(help="Its law. Default: 0.4,0.25,0.2,0.1,0.05.")] = None,
    draft: Annotated[str | None, Option(help="A draft's law, beside the three built in.")] = None,
    draws: Annotated[int | None, Option(help="For each draft. Default: 20000.")] = None,
    block: Annotated[int | None, Option(help="Tokens drafted at a time. Default: 4.")] = None,
    cost: Annotated[
        float | None, Option(help="Of a draft token, in target passes. Default: 0.1.")
    ] = None,
    seed: int = 0,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """The law of speculative sampling, and the bias of a wrong rule."""
    _run("speculative", **locals())


@app.command()
@claiming
def watermark(
    out: Out = None,
    words: Annotated[int | None, Option(help="The vocabulary's size. Default: 8.")] = None,
    lengths: Annotated[str | None, Option(help="Of the sequences. Default: 50,100,200.")] = None,
    repeats: Repeats = None,
    level: Annotated[float | None, Option(help="The rate of false alarms. Default: 0.01.")] = None,
    tables: Annotated[
        str | None, Option(help="Numbers of tables to reuse. Default: 1,5,20.")
    ] = None,
    seed: int = 0,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """A watermark's signal and its test, with fresh and with reused score tables."""
    _run("watermark", **locals())


@app.command()
@claiming
def inference(
    out: Out = None,
    offset: Annotated[float | None, Option(help="The predictor's b. Default: 2.3.")] = None,
    slope: Annotated[float | None, Option(help="The predictor's c. Default: 0.9.")] = None,
    labelled: Annotated[int | None, Option(help="Default: 200.")] = None,
    unlabelled: Annotated[int | None, Option(help="Default: 5000.")] = None,
    noise: Annotated[float | None, Option(help="The labels' own spread. Default: 0.6.")] = None,
    repeats: Repeats = None,
    level: Annotated[float | None, Option(help="The confidence. Default: 0.95.")] = None,
    seed: int = 0,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Bias, precision and coverage with predictions, and where they do harm."""
    _run("inference", **locals())
