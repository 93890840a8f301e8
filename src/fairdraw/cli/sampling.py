"""The commands `sample` and `invert`."""

import sys
from pathlib import Path
from typing import Annotated, Any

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


def sample(
    model: ModelName,
    out: Annotated[
        Path | None,
        Option(
            help="A folder, a .png grid, a .npy, .csv, .txt or .wav. Without it, text is printed."
        ),
    ] = None,
    count: Annotated[int | None, Option(help="Default: 16, or one per given input.")] = None,
    steps: NetworkCalls = None,
    sampler: SamplerName = "auto",
    label: Annotated[str | None, Option("--class", help="The class of every sample.")] = None,
    prompt: Annotated[
        str | None,
        Option(
            "--prompt", "--source", help="A caption, a text to continue or fill in, or a source."
        ),
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="TABLE", help="Several, in turn: a column prompt, or source.")
    ] = None,
    image: Annotated[
        Path | None, Option(help="Start from this image, or a folder, array or table of examples.")
    ] = None,
    mask: Annotated[Path | None, Option(help="With --image: its white part is drawn anew.")] = None,
    strength: Annotated[
        float | None, Option(help="How far to go from --image, 0 to 1. Default: 0.5; masked, 1.")
    ] = None,
    audio: Annotated[
        Path | None, Option(help="For a vocoder: a recording, a folder, or a mel spectrogram .npy.")
    ] = None,
    guidance: Guidance = None,
    eta: Annotated[float | None, Option(help="DDIM's share of fresh noise, 0 to 1.")] = None,
    variance: Annotated[
        str | None, Option(help="DDPM's noise variance: small, large or learned.")
    ] = None,
    clip: Annotated[
        bool | None, Option("--clip/--no-clip", help="Clip each predicted image to [-1, 1].")
    ] = None,
    noise: Annotated[Path | None, Option(help="A .npy of standard normal starts.")] = None,
    temperature: Annotated[
        float | None, Option(help="For tokens; 0 is greedy. Default: 1; for mask-predict 0.")
    ] = None,
    length: Annotated[int | None, Option(help="Tokens of text to write after the prompt.")] = None,
    gap: Annotated[str | None, Option(help="Marks a token to fill in. Default: _")] = None,
    candidates: Annotated[int | None, Option(help="Targets to choose the best of.")] = None,
    clamp: Annotated[
        float | None, Option(help="The last share of the steps that snap to embeddings.")
    ] = None,
    trajectory: Annotated[
        Path | None, Option(help="Show each step: a .png strip, a .gif, or for text a .txt.")
    ] = None,
    batch_size: Annotated[int | None, Option(help="Samples per pass; changes no sample.")] = None,
    seed: Annotated[int | None, Option(help="Default: a new one, which is printed.")] = None,
    device: Device = None,
    precision: Precision = "float32",
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Draw samples from a run or a DDPM checkpoint, edit images or text, or vocode audio."""
    from fairdraw.diffusion import TokenModel, load_model, sample, vocode
    from fairdraw.files.text_outputs import separator

    drawing: dict[str, Any] = {
        "count": count,
        "label": label,
        "prompt": prompt,
        "prompts": prompts,
        "image": image,
        "mask": mask,
        "strength": strength,
        "guidance": guidance,
        "eta": eta,
        "variance": variance,
        "clip": clip,
        "noise": noise,
        "temperature": temperature,
        "length": length,
        "gap": gap,
        "candidates": candidates,
        "clamp": clamp,
        "trajectory": trajectory,
        "batch_size": batch_size,
    }
    if audio and (sampler != "auto" or any(each is not None for each in drawing.values())):
        raise UserError("A vocoder takes --steps and --seed. Leave out the other options.")
    with shared_work() as report:
        loaded = load_model(model, device=device, precision=precision)
        kind = loaded.kind if isinstance(loaded, TokenModel) else None
        if out is None and kind not in ("text", "pairs"):
            raise UserError("Give --out: a folder, or a file such as samples.png.")
        common: dict[str, Any] = {"steps": steps, "seed": seed, "force": force, "report": report}
        if audio:
            fields = vars(vocode(loaded, audio, out, **common))
        else:
            fields = vars(sample(loaded, out, sampler=sampler, **common, **drawing))
    shown = {name: x for name, x in fields.items() if name not in ("samples", "sounds", "texts")}
    how = "" if audio else f"{fields['sampler']}, "
    summary = (
        f"in {fields['seconds']:.1f} s ({how}{fields['network_calls']} network calls, seed "
        f"{fields['seed']})."
    )
    if out is None:
        show(
            as_json,
            shown | {"texts": fields["texts"]},
            separator(kind == "pairs").join(fields["texts"]),
        )
        print(f"Sampled {summary}", file=sys.stderr)
    else:
        what = f"{fields['count']:,} {'sounds' if audio else 'samples'}"
        show(as_json, shown | {"out": out}, f"Wrote {what} to {out} {summary}")


def invert(
    model: ModelName,
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="An image, or a folder, array or table of examples.")
    ],
    out: Annotated[Path, Option(help="A .npy file for the noise.")],
    steps: Annotated[int | None, Option(help="DDIM's steps. Default: 50.")] = None,
    label: Annotated[str | None, Option("--class", help="The images' class.")] = None,
    prompt: Annotated[str | None, Option(help="The images' caption.")] = None,
    rounds: Annotated[int, Option(help="Network calls for each step.")] = 3,
    device: Device = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Find the noise from which DDIM draws given images."""
    from fairdraw.diffusion import invert, load_model

    loaded = load_model(model, device=device)
    options: dict[str, Any] = {"steps": steps, "label": label, "prompt": prompt, "rounds": rounds}
    with progress_bar() as report:
        result = invert(loaded, images, out, force=force, report=report, **options)
    show(
        as_json,
        {"count": len(result.noise), **vars(result), "noise": out},
        f"Wrote {out}. `sample --noise {out} --sampler ddim --steps {result.steps} --guidance 1 "
        f"--no-clip` gives the images back, to an RMS error of {result.error:.2g}.",
    )
