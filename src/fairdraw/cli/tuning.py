"""The commands `tune` and `merge`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from fairdraw.cli.options import AsJson, Device, Force, LanguageModelName, System
from fairdraw.cli.output import shared_work, show

if TYPE_CHECKING:
    from fairdraw.language.tuning import TuneResult
    from fairdraw.stats import Estimate


def tune(
    model: LanguageModelName,
    table: Annotated[
        Path,
        Argument(
            metavar="TABLE",
            help="With prompt and completion, messages or text; or prompt, chosen and rejected.",
        ),
    ],
    out: Annotated[Path, Option(metavar="ADAPTER", help="The adapter's folder.")],
    init: Annotated[
        str | None, Option(metavar="ADAPTER", help="Start from this adapter: DPO's reference.")
    ] = None,
    rank: Annotated[int | None, Option(help="Default: 8.")] = None,
    alpha: Annotated[float | None, Option(help="The scale is α/rank. Default: 2 × rank.")] = None,
    target: Annotated[
        list[str] | None, Option(help="A kind of layer, such as q_proj; may repeat. Default: all.")
    ] = None,
    beta: Annotated[
        float | None, Option(help="How closely DPO holds to the reference. Default: 0.1.")
    ] = None,
    epochs: Annotated[float | None, Option(help="Default: 2, or 1 for DPO.")] = None,
    batch_size: Annotated[
        int | None, Option(help="Examples per optimiser step. Default: 8.")
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="AdamW's peak rate. Default: 5e-4, or 2e-4 for DPO.")
    ] = None,
    max_length: Annotated[
        int | None, Option(help="Cut texts to so many tokens. Default: the context, up to 4096.")
    ] = None,
    holdout: Annotated[
        float | None, Option(help="The share of prompts to measure on. Default: 0.1, up to 300.")
    ] = None,
    test: Annotated[
        Path | None, Option(metavar="TABLE", help="Measure on this table instead.")
    ] = None,
    raw: Annotated[bool | None, Option("--raw", help="Use no chat template.")] = None,
    system: System = None,
    precision: Annotated[
        str | None, Option(help="float32 or bfloat16. Default: by the checkpoint and hardware.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Tune a language model with LoRA, on examples or by DPO on preferences."""
    from fairdraw.language.tuning import tune

    with shared_work() as report:
        result = tune(
            model,
            table,
            out,
            init=init,
            rank=rank,
            alpha=alpha,
            targets=target,
            beta=beta,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            max_length=max_length,
            holdout=holdout,
            test=test,
            raw=raw,
            system=system,
            precision=precision,
            resume=resume,
            seed=seed,
            device=device,
            force=force,
            report=report,
        )
    show(as_json, asdict(result), _describe(result))


def _describe(result: TuneResult) -> str:
    def interval(value: Estimate, form: str) -> str:
        ends = f" ({value.lower:{form}} to {value.upper:{form}})" if value.se else ""
        return f"{value.estimate:{form}}{ends}"

    lines = [
        f"Tuned on {result.examples:,} examples in {result.seconds:.0f} s. The loss went from "
        f"{result.first_loss:.4f} to {result.last_loss:.4f}. The adapter is in {result.adapter}."
    ]
    if result.held_out:
        lines.append(f"On {result.rows['held_out']:,} held-out examples, with 95% intervals:")
    for name, measure in result.held_out.items():
        form = ".1%" if name == "accuracy" else ".3f"
        lines.append(
            f"  {name}: {interval(measure.before, form)} before, {interval(measure.after, form)} "
            f"after; a change of {interval(measure.change, '+' + form)}"
        )
    return "\n".join(lines)


def merge(
    adapter: Annotated[
        str, Argument(metavar="ADAPTER", help="A LoRA adapter's folder or hub name.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The new model's folder.")],
    model: Annotated[str | None, Option(help="Default: the one that the adapter names.")] = None,
    precision: Annotated[
        str, Option(help="float32; or bfloat16 or float16, which round small updates away.")
    ] = "float32",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write an adapter and its model as one plain model."""
    from fairdraw.language import merge

    result = merge(adapter, out, model=model, precision=precision, force=force)
    show(as_json, vars(result), f"Merged {result.layers:,} layers of {result.model} into {out}.")
