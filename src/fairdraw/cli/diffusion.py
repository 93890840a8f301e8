"""The commands `demo`, `train`, `calibrate`, `evaluate` and `export`."""

import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fairdraw.cli.options import (
    AsJson,
    Device,
    Force,
    Guidance,
    ModelName,
    NetworkCalls,
    Precision,
    SamplerName,
)
from fairdraw.cli.output import progress_bar, shared_work, show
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
        Argument(
            metavar="DATA",
            help="A folder of images, audio or texts, a text, .npy, .npz or IDX file, or a table.",
        ),
    ],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder.")],
    minutes: Annotated[float | None, Option(help="The time budget. Default: 10.")] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps, instead of --minutes.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue RUN by its stored plan.")] = False,
    init: Annotated[
        str | None,
        Option(
            metavar="MODEL", help="Start from this run, DDPM checkpoint or masked language model."
        ),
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
    method: Annotated[
        str | None,
        Option(
            help="diffusion, flow, vae, maskgit, masked, mask-predict, embedding or wavegrad. "
            "Default: by the data."
        ),
    ] = None,
    recipe: Annotated[
        str | None,
        Option(help="default; ddpm, the classic; or improved, which learns its variance."),
    ] = None,
    vae: Annotated[
        str | None, Option(metavar="RUN", help="Train in the latent space of this VAE.")
    ] = None,
    downscale: Annotated[
        int | None,
        Option(help="For vae and maskgit: codes are images 2, 4, 8 or 16 times smaller."),
    ] = None,
    captions: Annotated[
        bool | None,
        Option("--captions/--no-captions", help="Use a metadata file's captions. Default: yes."),
    ] = None,
    text_encoder: Annotated[
        str | None, Option(metavar="MODEL", help="For captions. Default: all-MiniLM-L6-v2.")
    ] = None,
    rate: Annotated[int | None, Option(help="Audio's sampling rate. Default: the files'.")] = None,
    vocabulary: Annotated[
        str | None, Option(help="For text: characters, words, subwords, or a number of subwords.")
    ] = None,
    length: Annotated[
        int | None, Option(help="Tokens of text seen at once. Default: 128; for pairs 256.")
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
        Option(help="The optimiser's peak rate. Default: by the method."),
    ] = None,
    seed: Annotated[int | None, Option(help="Default: 0.")] = None,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Train a generative model on images, vectors, audio, text or pairs of texts."""
    from fairdraw.diffusion import train

    with shared_work() as report:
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
            vae=vae,
            downscale=downscale,
            captions=captions,
            text_encoder=text_encoder,
            rate=rate,
            vocabulary=vocabulary,
            length=length,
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


def evaluate(
    model: ModelName,
    data: Annotated[
        Path, Argument(metavar="DATA", help="Real data that the model was not trained on.")
    ],
    out: Annotated[
        Path | None, Option(help="The HTML report. Default: a new evaluation.html.")
    ] = None,
    measure: Annotated[
        list[str] | None, Option(help="bound, ode, quality or copying; may repeat. Default: all.")
    ] = None,
    count: Annotated[
        int | None, Option(help="Examples for each measure. Default: a minute or two's worth.")
    ] = None,
    training: Annotated[
        Path | None, Option(help="The training data, to check for copies. Default: the run's.")
    ] = None,
    labels: Annotated[str | None, Option(help="The classes of DATA, as for train.")] = None,
    features: Annotated[
        str, Option(help="A DINOv2 model to compare images by, or pixels.")
    ] = "facebook/dinov2-small",
    sampler: SamplerName = "auto",
    steps: NetworkCalls = None,
    guidance: Guidance = None,
    seed: int = 0,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's likelihood, the quality of its samples and its copying."""
    from fairdraw.diffusion import Measure, evaluate, load_model
    from fairdraw.files.atomic import free_name

    def tell(x: Measure) -> None:
        show(as_json, vars(x), f"{x.measure}: {x.estimate:.4g} ± {x.se:.2g}  {x.note}")

    with progress_bar() as report:
        result = evaluate(
            load_model(model, device=device),
            data,
            out or free_name("evaluation", ".html"),
            measures=measure,
            count=count,
            training=training,
            labels=labels,
            features=features,
            sampler=sampler,
            steps=steps,
            guidance=guidance,
            seed=seed,
            force=force,
            each=tell,
            report=report,
        )
    print(f"The report is in {result.report}.", file=sys.stderr)


def export(
    run: Annotated[str, Argument(metavar="RUN", help="A run of images.")],
    out: Annotated[Path, Option(metavar="DIR", help="The pipeline's folder.")],
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Write a run as a pipeline that diffusers loads."""
    from fairdraw.diffusion import export, load_model

    result = export(load_model(run, device="cpu"), out, force=force)
    parts = f"a network and a scheduler, for the class labels {', '.join(result.classes[:20])}"
    show(as_json, vars(result), f"Wrote {out}: {'a DDIMPipeline' if result.pipeline else parts}.")
