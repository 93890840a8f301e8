"""`train`: from a user's data to a calibrated model in a run folder."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion import continuous_training as continuous
from fairdraw.diffusion import planning
from fairdraw.diffusion.calibration_store import Calibration
from fairdraw.diffusion.discrete import training as discrete
from fairdraw.diffusion.discrete.model import TOKEN_METHODS
from fairdraw.diffusion.loading import Source
from fairdraw.diffusion.model import METHODS
from fairdraw.diffusion.planning import Prepared, read_data
from fairdraw.errors import UserError
from fairdraw.files.datasets import Dataset
from fairdraw.files.hub import lasting_name
from fairdraw.files.sequences import Corpus, Pairs
from fairdraw.progress import Report, silent
from fairdraw.training import team
from fairdraw.training.devices import choose_device
from fairdraw.training.run import Run, require_unchanged
from fairdraw.training.supervise import recent_loss

Data = Source | np.ndarray | Dataset | Corpus | Pairs


@dataclass(frozen=True)
class TrainResult:
    """`steps` and `seconds` count the whole run. `loss` is the mean over its last steps."""

    steps: int
    seconds: float
    loss: float
    run: Path
    calibration: Calibration | None


def train(
    data: Data,
    out: Source,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    resume: bool = False,
    init: Source | None = None,
    rank: int | None = None,
    method: str | None = None,
    recipe: str | None = None,
    vae: Source | None = None,
    downscale: int | None = None,
    text_encoder: str | None = None,
    vocabulary: str | int | None = None,
    length: int | None = None,
    network: str | None = None,
    time_steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    size: tuple[int, int] | None = None,
    columns: Sequence[str] | None = None,
    labels: str | None = None,
    classes: bool | None = None,
    captions: bool | None = None,
    rate: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    force: bool = False,
    report: Report = silent,
) -> TrainResult:
    """Train a model on images, vectors, audio, text or pairs of texts.

    Args:
        data: A folder of images, audio files or texts, a .npy, .npz, IDX or text file, a table,
            an array, a `Dataset`, a `Corpus` or `Pairs`.
        out: The run folder.
        minutes: The time budget, calibration included and reading the data not. By default 10,
            or less for data so small that more training would only copy it.
        steps: A number of optimiser steps instead. On a CPU it repeats and resumes exactly.
        resume: Continue the run in `out` by its stored plan. A new `minutes` or `steps` is its
            new total; other options must stay as they were, or be left out.
        init: A run, a DDPM checkpoint or a masked language model to start from. Its network,
            schedule, vocabulary and size are kept.
        rank: With `init`, train only a LoRA adapter of this rank.
        method: The first is the default. For images and vectors "diffusion", "flow" or "vae", and
            for images also "maskgit"; for audio "wavegrad"; for text "masked" or "embedding"; for
            pairs "mask-predict" or "embedding".
        recipe: For diffusion: "default"; "ddpm", the linear schedule with noise prediction; or
            "improved", the cosine schedule with a learned variance and the hybrid loss.
        vae: A VAE's run, in whose latent space to train.
        downscale: Makes a VAE's codes images that are 2, 4, 8 or 16 times smaller, not vectors.
            For MaskGIT, the side of a token in pixels.
        text_encoder: The hub model that embeds captions; by default all-MiniLM-L6-v2.
        vocabulary: "characters", "words", "subwords", or a number of subwords to learn. By default
            characters; for pairs, what suits each side.
        length: The tokens of text that the model sees at once, by default 128; or the most that a
            source or a target may have, by default 256.
        network: "tiny", "small", "medium" or "large". By default, what suits the budget.
        time_steps: The length T of the noise schedule; by default 1,000.
        size: The (height, width) to train at. By default the images' own, up to 64 pixels on a
            CPU and 128 on a GPU.
        columns: A table's columns to use; by default the numeric ones, or `text`, or `source`
            and `target`.
        labels: A table's class column, a key of the .npz, or a file of labels.
        classes: False ignores class folders and labels.
        captions: False ignores a metadata file beside the images.
        rate: The sampling rate of audio. By default the files' median, up to 24 kHz.
        seed: By default 0.
        force: Replace the run in `out`.

    Raises:
        KeyboardInterrupt: On Ctrl-C, after saving.
    """
    choices: dict[str, Any] = {
        "init": init and lasting_name(os.fspath(init)),
        "rank": rank,
        "method": method,
        "recipe": recipe,
        "vae": vae and lasting_name(os.fspath(vae)),
        "downscale": downscale,
        "text_encoder": text_encoder and lasting_name(text_encoder),
        "vocabulary": None if vocabulary is None else str(vocabulary).strip().lower(),
        "length": length,
        "network": network,
        "time_steps": time_steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
    }
    reading: dict[str, Any] = {
        "size": size,
        "columns": columns or None,
        "labels": labels,
        "use_classes": classes,
        "use_captions": captions,
        "rate": rate,
    }
    choices, reading = _given(choices), _given(reading)
    planning.check_options(choices, minutes, steps, resume)
    place, run = choose_device(device), Run(Path(out).expanduser())
    if isinstance(data, str | os.PathLike) and run.is_inside(Path(data).expanduser()):
        raise UserError(f"{out} is inside the data, and would be read as data. Change --out.")

    with run.claimed(resume, force), torch.random.fork_rng([]):
        if resume:
            prepared = _resumed(run, data, choices, reading, minutes, steps)
        else:
            prepared = _begun(data, choices, reading, place, minutes, steps)
        if prepared[0]["method"] in TOKEN_METHODS:
            trainer, calibration = discrete.fit(run, prepared, resume, place, report), None
        else:
            trainer, calibration = continuous.fit(run, prepared, resume, place, report)
    loss = recent_loss(trainer.losses)
    return TrainResult(trainer.step, trainer.seconds, loss, run.folder, calibration)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _begun(
    data: Data,
    choices: Mapping[str, Any],
    reading: Mapping[str, Any],
    device: torch.device,
    minutes: float | None,
    steps: int | None,
) -> Prepared:
    options = data, choices, reading, device, minutes, steps
    kind = discrete.token_kind(data, choices, reading)
    description, dataset, state = (
        discrete.begin(kind, *options) if kind else continuous.begin(*options)
    )
    if isinstance(data, str | os.PathLike):
        description["data"]["path"] = str(Path(data).expanduser().resolve())
    # Each process has timed the networks for itself.
    return team.current().from_leader(description), dataset, state


def _resumed(
    run: Run,
    data: Data,
    choices: Mapping[str, Any],
    reading: Mapping[str, Any],
    minutes: float | None,
    steps: int | None,
) -> Prepared:
    description, state = run.read(METHODS + TOKEN_METHODS)
    require_unchanged(choices, description["choices"])
    dataset = read_data(data, description["reading"] | reading)
    if dataset.fingerprint() != description["data"]["fingerprint"]:
        raise UserError(
            f"This is not the data that {run.folder} was trained on, or it is read with other "
            "options. Give the same data, or start a new run."
        )
    if minutes or steps:
        description |= planning.new_length(description, state, minutes, steps)
    return description, dataset, state
