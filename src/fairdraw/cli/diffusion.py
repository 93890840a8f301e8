"""The commands `demo`, `train`, `sample` and `calibrate`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fairdraw.cli.options import AsJson, Device, Force, Guidance, ModelName, Precision
from fairdraw.cli.output import progress_bar, show
from fairdraw.errors import UserError


def demo(
    out: Annotated[
        Path | None, Option(help="The run folder. Default: a new fairdraw-demo.")
    ] = None,
    minutes: Annotated[float, Option(help="The time budget.")] = 1,
    seed: int = 0,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Train on handwritten digits for a minute, and draw new ones."""
    from fairdraw.demo import demo

    with progress_bar() as report:
        result = demo(out, minutes=minutes, seed=seed, device=device, force=force, report=report)
    show(as_json, vars(result), f"Open {result.grid}: each row holds new samples of one digit.")


def _parse_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX×*,]\s*(\d{1,9})\s*)?", text)):
        raise UserError(f"--size is one side or height x width, such as 32 or 48x64, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def train(
    data: Annotated[
        Path,
        Argument(metavar="DATA", help="A folder of images, a .npy, .npz or IDX file, or a table."),
    ],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder.")],
    minutes: Annotated[float | None, Option(help="The time budget. Default: 10.")] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps, instead of --minutes.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue RUN by its stored plan.")] = False,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="Start from this run or DDPM checkpoint.")
    ] = None,
    rank: Annotated[
        int | None, Option(help="With --init: train only a LoRA adapter of this rank.")
    ] = None,
    size: Annotated[str | None, Option(help="The image size to train at: 32, or 48x64.")] = None,
    column: Annotated[list[str] | None, Option(help="A table's column to use; may repeat.")] = None,
    labels: Annotated[
        str | None, Option(help="A table's class column, a key of the .npz, or a file of labels.")
    ] = None,
    classes: Annotated[
        bool | None,
        Option("--classes/--no-classes", help="Use class folders and labels. Default: yes."),
    ] = None,
    method: Annotated[str | None, Option(help="diffusion.")] = None,
    recipe: Annotated[
        str | None, Option(help="default, or ddpm: linear schedule, noise prediction, simple loss.")
    ] = None,
    network: Annotated[
        str | None, Option(help="tiny, small, medium or large. Default: by the budget.")
    ] = None,
    time_steps: Annotated[
        int | None, Option(help="The schedule's length T. Default: 1000.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Examples per optimiser step.")] = None,
    learning_rate: Annotated[
        float | None,
        Option(help="The peak rate. Default: 0.02; with --init 1e-4, or 1e-3 with --rank."),
    ] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Train a diffusion model on images or vectors."""
    from fairdraw.diffusion import train

    with progress_bar() as report:
        result = train(
            data,
            out,
            minutes=minutes,
            steps=steps,
            resume=resume,
            init=init,
            rank=rank,
            method=method,
            recipe=recipe,
            network=network,
            time_steps=time_steps,
            batch_size=batch_size,
            learning_rate=learning_rate,
            size=_parse_size(size),
            columns=column,
            labels=labels,
            classes=classes,
            seed=seed,
            device=device,
            force=force,
            report=report,
        )
    show(
        as_json,
        vars(result) | {"calibration": result.calibration and vars(result.calibration)},
        f"Trained {result.steps:,} steps in {result.seconds:.0f} s, to a loss of "
        f"{result.loss:.4f}. The run is in {out}.",
    )


def sample(
    model: ModelName,
    out: Annotated[
        Path, Option(help="A folder (a file per image), a .png grid, a .npy, or a .csv or .txt.")
    ],
    count: Annotated[int | None, Option(help="Default: 16, or one per given noise.")] = None,
    steps: Annotated[int | None, Option(help="Network calls per sample.")] = None,
    sampler: Annotated[str, Option(help="auto, calibrated, multistep, ddim or ddpm.")] = "auto",
    label: Annotated[str | None, Option("--class", help="The class of every sample.")] = None,
    guidance: Guidance = None,
    eta: Annotated[float | None, Option(help="DDIM's share of fresh noise, 0 to 1.")] = None,
    variance: Annotated[str | None, Option(help="DDPM's noise variance: small or large.")] = None,
    clip: Annotated[
        bool | None, Option("--clip/--no-clip", help="Clip each predicted image to [-1, 1].")
    ] = None,
    noise: Annotated[Path | None, Option(help="A .npy of standard normal starts.")] = None,
    trajectory: Annotated[
        Path | None, Option(help="A .png strip or .gif of the states and predicted images.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Samples per pass; changes no sample.")] = None,
    seed: Annotated[int | None, Option(help="Default: a new one, which is printed.")] = None,
    device: Device = None,
    precision: Precision = "float32",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Draw samples from a run or a DDPM checkpoint."""
    from fairdraw.diffusion import load_model, sample

    loaded = load_model(model, device=device, precision=precision)
    with progress_bar() as report:
        result = sample(
            loaded,
            out,
            count=count,
            steps=steps,
            sampler=sampler,
            label=label,
            guidance=guidance,
            eta=eta,
            variance=variance,
            clip=clip,
            noise=noise,
            trajectory=trajectory,
            seed=seed,
            batch_size=batch_size,
            force=force,
            report=report,
        )
    show(
        as_json,
        {name: value for name, value in vars(result).items() if name != "samples"} | {"out": out},
        f"Wrote {result.count:,} samples to {out} in {result.seconds:.1f} s "
        f"({result.sampler}, {result.network_calls} network calls, seed {result.seed}).",
    )


def calibrate(
    model: ModelName,
    steps: Annotated[
        list[int] | None, Option(help="Network calls to fit for; may repeat. Default: 10.")
    ] = None,
    guidance: Guidance = None,
    noises: Annotated[
        int | None, Option(help="Noises to fit to. Default: about two minutes' worth.")
    ] = None,
    seed: int = 0,
    device: Device = None,
    precision: Precision = "float32",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Fit the few-step solver to a model, for `sample` to use."""
    from fairdraw.diffusion import calibrate, load_model

    loaded = load_model(model, device=device, precision=precision)
    with progress_bar() as report:
        results = calibrate(
            loaded, steps, guidance=guidance, noises=noises, seed=seed, force=force, report=report
        )
    for result in results:
        verdict = (
            "`sample` now uses it" if result.helps else "That is no gain, so `sample` skips it"
        )
        show(
            as_json,
            vars(result) | {"used": result.helps},
            f"{result.steps} steps: error {result.error:.2g} ± {result.se:.1g} on "
            f"{result.checked_noises} unseen noises, against {result.uncalibrated_error:.2g} "
            f"uncalibrated. {verdict}.",
        )
