"""`train`: from a user's data to a calibrated model in a run folder."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion import adapting, planning
from fairdraw.diffusion.calibration import DEFAULT_STEPS, Effort, calibrate
from fairdraw.diffusion.calibration_store import Calibration
from fairdraw.diffusion.loading import Source, load_model
from fairdraw.diffusion.model import METHODS, Model
from fairdraw.diffusion.objective import objective_for
from fairdraw.diffusion.samplers import VECTOR_STEPS
from fairdraw.diffusion.sampling import sample
from fairdraw.diffusion.vocoding import vocode
from fairdraw.errors import UserError
from fairdraw.files.datasets import Dataset, read_dataset
from fairdraw.files.hub import lasting_name
from fairdraw.progress import Report, silent
from fairdraw.training import team
from fairdraw.training.devices import choose_device
from fairdraw.training.loop import Trainer
from fairdraw.training.plan import Plan
from fairdraw.training.run import Run, part_of, require_unchanged
from fairdraw.training.supervise import recent_loss, supervise

log = logging.getLogger(__name__)

Data = Source | np.ndarray | Dataset

_PREVIEW_SECONDS = 3
# Denoiser calls per example trained on that come to about a twentieth of the training's work.
_CALIBRATION_CALLS_PER_EXAMPLE = 0.15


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
    """Train a model on images, vectors or audio, and calibrate its solver.

    Args:
        data: A folder of images or of audio files, a .npy, .npz or IDX file, a table, an array
            or a `Dataset`.
        out: The run folder.
        minutes: The time budget, calibration included and reading the data not. By default 10,
            or less for data so small that more training would only copy it.
        steps: A number of optimiser steps instead. Such a run is repeatable and resumes exactly.
        resume: Continue the run in `out` by its stored plan. A new `minutes` or `steps` is its
            new total; other options must stay as they were, or be left out.
        init: A run or a DDPM checkpoint to start from. Its network, schedule and size are kept.
        rank: With `init`, train only a LoRA adapter of this rank.
        method: "diffusion", "flow", "vae" or "wavegrad". By default the first, or for audio the
            last.
        recipe: For diffusion: "default"; "ddpm", the linear schedule with noise prediction; or
            "improved", the cosine schedule with a learned variance and the hybrid loss.
        vae: A VAE's run, in whose latent space to train.
        downscale: Makes a VAE's codes images that are 2, 4, 8 or 16 times smaller, not vectors.
        text_encoder: The hub model that embeds captions; by default all-MiniLM-L6-v2.
        network: "tiny", "small", "medium" or "large". By default, what suits the budget.
        time_steps: The length T of the noise schedule; by default 1,000.
        size: The (height, width) to train at. By default the images' own, up to 64 pixels on a
            CPU and 128 on a GPU.
        columns: A table's columns to use; by default the numeric ones.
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
            description, dataset, state = _resumed(run, data, choices, reading, minutes, steps)
        else:
            description, dataset, state = _begun(data, choices, reading, place, minutes, steps)
        model, dataset, trainer = _trainer(description, dataset, state, place)
        if resume:
            trainer.restore(state)
        trainer.constants = adapting.frozen_weights(model.network)
        del state  # else a copy of the checkpoint stays in memory for the whole run
        _announce(description, model, dataset)

        def averaged() -> Model:
            ready = Model.from_run(description, trainer.state())
            ready.name, ready.calibrations = str(out), run.calibrations
            ready.network.to(place)
            return ready

        started, calibration = time.monotonic() - trainer.seconds, None
        supervise(trainer, run, description, report, lambda to: _preview(averaged(), dataset, to))
        if team.current().leads and (chosen := description["choices"]).get("rank"):
            average = part_of(trainer.state(), "average")
            adapting.export_adapter(model, average, chosen["init"], run.folder / "adapter")
        if team.current().leads and model.method in ("diffusion", "flow"):
            deadline = description["minutes"] and started + 60 * description["minutes"]
            with team.alone():
                calibration = _calibrate(averaged(), trainer, deadline, report)
    seconds = time.monotonic() - started
    return TrainResult(trainer.step, seconds, recent_loss(trainer.losses), run.folder, calibration)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _read(data: Data, reading: Mapping[str, Any]) -> Dataset:
    return data if isinstance(data, Dataset) else read_dataset(data, **reading)


Prepared = tuple[dict[str, Any], Dataset, dict[str, np.ndarray]]


def _begun(
    data: Data,
    choices: Mapping[str, Any],
    reading: Mapping[str, Any],
    device: torch.device,
    minutes: float | None,
    steps: int | None,
) -> Prepared:
    """The description, the data, and as constants the weights that --init or --vae gives."""
    source = choices.get("init") or choices.get("vae")
    base = load_model(source, device=str(device)) if source else None
    dataset = _read(data, reading := planning.reading_options(choices, reading, base, device))
    description = planning.describe_run(dataset, base, device, choices, minutes, steps)
    description["reading"] = reading
    if isinstance(data, str | os.PathLike):
        description["data"]["path"] = str(Path(data).expanduser().resolve())
    weights = adapting.frozen_weights(base.network) if base else {}
    state = {f"constants/{name}": weight for name, weight in weights.items()}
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
    description, state = run.read(METHODS)
    require_unchanged(choices, description["choices"])
    dataset = _read(data, description["reading"] | reading)
    if dataset.fingerprint() != description["data"]["fingerprint"]:
        raise UserError(
            f"This is not the data that {run.folder} was trained on, or it is read with other "
            "options. Give the same data, or start a new run."
        )
    if minutes or steps:
        description |= planning.new_length(description, state, minutes, steps)
    return description, dataset, state


def _trainer(
    description: Mapping[str, Any],
    data: Dataset,
    state: Mapping[str, np.ndarray],
    device: torch.device,
) -> tuple[Model, Dataset, Trainer]:
    plan, chosen = Plan(**description["plan"]), description["choices"]
    torch.manual_seed(plan.seed)
    model, given = Model.from_description(description), part_of(state, "constants")
    model.network.load_state_dict(
        {name: torch.tensor(x) for name, x in given.items()}, strict=False
    )
    if chosen.get("rank"):
        adapting.attach_adapter(model, chosen["rank"], plan.seed)
    data = data if model.waveform else model.conformed(data, "The data")
    return model, data, Trainer(model.network.to(device), objective_for(model, data), plan)


def _announce(description: Mapping[str, Any], model: Model, data: Dataset) -> None:
    minutes, steps = description["minutes"], description["plan"]["steps"]
    chosen, count = description["choices"], len(data.examples)
    what = chosen.get("init") or f"the {chosen['network']} {model.method} network"
    if data.rate:
        examples = f"{count / data.rate:,.0f} seconds of sound"
    else:
        examples = f"{count:,} examples of shape {'×'.join(map(str, model.codec.data_shape))}"
    lengths = [minutes and f"{minutes:g} min", steps and f"{steps:,} steps"]
    log.info(
        "Training %s (%s parameters) on %s%s, for %s on %s.",
        f"an adapter of {what}" if "rank" in chosen else what,
        f"{sum(each.numel() for each in model.network.parameters() if each.requires_grad):,}",
        examples,
        f" in {len(data.class_names):,} classes" if data.class_names else "",
        " or at most ".join(filter(None, lengths)),
        model.device,
    )


def _preview(model: Model, data: Dataset, path: Path) -> None:
    if data.rate:
        sound = np.array(data.examples[: _PREVIEW_SECONDS * data.rate])
        vocode(model, sound, path.with_suffix(".wav"), seed=0, force=True)
        return
    count = 16 if model.makes_images else max(1, min(1000, 2**22 // model.dimensions))
    options: Any = {} if model.method == "vae" else {"steps": 10, "sampler": "multistep"}
    sample(model, path, count=count, seed=0, force=True, **options)


def _calibrate(
    model: Model, trainer: Trainer, deadline: float | None, report: Report
) -> Calibration | None:
    steps = DEFAULT_STEPS if model.makes_images else VECTOR_STEPS
    if deadline is None:
        examples = trainer.step * trainer.plan.batch_size
        calls = _CALIBRATION_CALLS_PER_EXAMPLE * examples
    else:
        timed = sample(model, count=model.batch_size, steps=3, sampler="multistep", seed=0)
        calls = 0.7 * (deadline - time.monotonic()) * 3 * timed.count / timed.seconds
        if Effort.within(calls, model, [steps]).calls > calls:
            log.info("No time is left to calibrate. Run `fairdraw calibrate %s`.", model.name)
            return None
    return calibrate(model, steps, calls=calls, seed=trainer.plan.seed, report=report)[0]
