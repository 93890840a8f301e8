"""`train`: from a user's data to a calibrated model in a run folder."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion import adapting, recipes
from fairdraw.diffusion.calibration import DEFAULT_STEPS, Effort, calibrate
from fairdraw.diffusion.calibration_store import Calibration
from fairdraw.diffusion.codecs import Pixels
from fairdraw.diffusion.loading import Source, load_model
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.objective import Denoising
from fairdraw.diffusion.randomness import MAX_SEED
from fairdraw.diffusion.samplers import VECTOR_STEPS
from fairdraw.diffusion.sampling import sample
from fairdraw.errors import UserError, require_between, require_choice
from fairdraw.files.adapters import MAX_RANK
from fairdraw.files.datasets import Dataset, read_dataset
from fairdraw.files.hub import lasting_name
from fairdraw.progress import Report, silent
from fairdraw.training.devices import choose_device
from fairdraw.training.loop import Trainer
from fairdraw.training.plan import Plan
from fairdraw.training.run import Run, part_of, require_unchanged
from fairdraw.training.supervise import recent_loss, supervise

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 10
_DEFAULTS = {"method": "diffusion", "recipe": "default", "time_steps": 1000, "seed": 0}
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
    data: Source | np.ndarray | Dataset,
    out: Source,
    *,
    minutes: float | None = None,
    steps: int | None = None,
    resume: bool = False,
    init: Source | None = None,
    rank: int | None = None,
    method: str | None = None,
    recipe: str | None = None,
    network: str | None = None,
    time_steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    size: tuple[int, int] | None = None,
    columns: Sequence[str] | None = None,
    labels: str | None = None,
    classes: bool | None = None,
    seed: int | None = None,
    device: str | None = None,
    force: bool = False,
    report: Report = silent,
) -> TrainResult:
    """Train a diffusion model on images or vectors, and calibrate its solver.

    Args:
        data: A folder of images, a .npy, .npz or IDX file, a table, an array or a `Dataset`.
        out: The run folder.
        minutes: The time budget, calibration included and reading the data not. By default 10,
            or less for data so small that more training would only copy it.
        steps: A number of optimiser steps instead. Such a run is repeatable and resumes exactly.
        resume: Continue the run in `out` by its stored plan. A new `minutes` or `steps` is its
            new total; other options must stay as they were, or be left out.
        init: A run or a DDPM checkpoint to start from. Its network, schedule and size are kept.
        rank: With `init`, train only a LoRA adapter of this rank.
        method: "diffusion".
        recipe: "default", or "ddpm" for the linear schedule with noise prediction.
        network: "tiny", "small", "medium" or "large". By default, what suits the budget.
        time_steps: The length T of the noise schedule; by default 1,000.
        size: The (height, width) to train at. By default the images' own, up to 64 pixels on a
            CPU and 128 on a GPU.
        columns: A table's columns to use; by default the numeric ones.
        labels: A table's class column, a key of the .npz, or a file of labels.
        classes: False ignores class folders and labels.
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
    }
    choices, reading = _given(choices), _given(reading)
    _check_options(choices, minutes, steps, resume)
    place, run = choose_device(device), Run(Path(out).expanduser())
    if isinstance(data, str | os.PathLike) and run.is_inside(Path(data).expanduser()):
        raise UserError(f"{out} is inside the data, and would be read as data. Change --out.")

    with run.claimed(resume, force), torch.random.fork_rng([]):
        if resume:
            description, state = run.read("diffusion")
            require_unchanged(choices, description["choices"])
            dataset = _read(data, description["reading"] | reading)
            if dataset.fingerprint() != description["data"]["fingerprint"]:
                raise UserError(
                    f"This is not the data that {out} was trained on, or it is read with other "
                    "options. Give the same data, or start a new run."
                )
            if minutes or steps:
                description |= _new_length(description, state, minutes, steps)
            start = part_of(state, "constants")
        else:
            base = None if init is None else load_model(init, device="cpu")
            reading = adapting.reading_for(base, reading) if base else reading
            reading["longest_side"] = 64 if place.type == "cpu" else 128
            dataset = _read(data, reading)
            if not (minutes or steps):
                minutes, steps = DEFAULT_MINUTES, recipes.useful_steps(dataset)
            description = _describe_run(dataset, base, place, choices, minutes, steps)
            description["reading"] = reading
            start = adapting.frozen_weights(base.network.requires_grad_(False)) if base else {}

        plan, chosen = Plan(**description["plan"]), description["choices"]
        torch.manual_seed(plan.seed)
        model = Model.from_description(description)
        model.network.load_state_dict({name: torch.tensor(x) for name, x in start.items()}, False)
        if chosen.get("rank"):
            adapting.attach_adapter(model, chosen["rank"], plan.seed)
        dataset = adapting.conformed(dataset, model) if "init" in chosen else dataset
        trainer = Trainer(model.network.to(place), Denoising(model, dataset), plan)
        if resume:
            trainer.restore(state)
        trainer.constants = adapting.frozen_weights(model.network)
        state, start, base = {}, {}, None  # else copies stay in memory for the whole run
        _announce(description, model, dataset)

        def averaged() -> Model:
            ready = Model.from_run(description, trainer.state())
            ready.name, ready.calibrations = str(out), run.calibrations
            ready.network.to(place)
            return ready

        started = time.monotonic() - trainer.seconds
        supervise(trainer, run, description, report, lambda path: _preview(averaged(), path))
        if chosen.get("rank"):
            average = part_of(trainer.state(), "average")
            adapting.export_adapter(model, average, chosen["init"], run.folder / "adapter")
        deadline = description["minutes"] and started + 60 * description["minutes"]
        calibration = _calibrate(averaged(), trainer, deadline, report)
    seconds = time.monotonic() - started
    return TrainResult(trainer.step, seconds, recent_loss(trainer.losses), run.folder, calibration)


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _read(data: Source | np.ndarray | Dataset, reading: Mapping[str, Any]) -> Dataset:
    return data if isinstance(data, Dataset) else read_dataset(data, **reading)


def _check_options(
    choices: Mapping[str, Any], minutes: float | None, steps: int | None, resume: bool
) -> None:
    if "rank" in choices and not ("init" in choices or resume):
        raise UserError("--rank adapts a trained model. Name one with --init.")
    if "init" in choices and choices.keys() & {"recipe", "network", "time_steps"}:
        raise UserError("--init sets the recipe, the network and the time steps. Leave those out.")
    require_between("--rank", choices.get("rank"), 1, MAX_RANK)
    if minutes is not None and steps is not None:
        raise UserError("--minutes and --steps both set the run's length. Give one of them.")
    require_between("--minutes", minutes, 0.001, 1_000_000)
    require_between("--steps", steps, 1, 1_000_000_000)
    require_choice("--method", choices.get("method"), ["diffusion"])
    require_choice("--recipe", choices.get("recipe"), recipes.RECIPES)
    require_choice("--network", choices.get("network"), recipes.SIZES)
    require_between("--time-steps", choices.get("time_steps"), 50, 10_000)
    require_between("--batch-size", choices.get("batch_size"), 1, 1_000_000)
    require_between("--learning-rate", choices.get("learning_rate"), 1e-9, 10)
    require_between("--seed", choices.get("seed"), 0, MAX_SEED)


def _loop_seconds(minutes: float | None) -> float | None:
    """A time budget less what the last save and the calibration need."""
    return minutes and 60 * minutes - min(max(3 * minutes, 7), 20 * minutes)


def _new_length(
    description: Mapping[str, Any],
    state: Mapping[str, np.ndarray],
    minutes: float | None,
    steps: int | None,
) -> dict[str, Any]:
    done, spent = len(state["losses"]), float(state["seconds"]) / 60
    if (steps and steps < done) or (minutes and description["minutes"] != minutes < spent):
        raise UserError(
            f"The run has done {done:,} steps in {spent:.1f} minutes. With --resume, "
            "--steps or --minutes is the new total: give more than that."
        )
    plan = description["plan"] | {"steps": steps, "seconds": _loop_seconds(minutes)}
    return {"plan": plan, "minutes": minutes}


def _describe_run(
    data: Dataset,
    base: Model | None,
    device: torch.device,
    given: Mapping[str, Any],
    minutes: float | None,
    steps: int | None,
) -> dict[str, Any]:
    codec, seconds = base.codec if base else recipes.choose_codec(data), _loop_seconds(minutes)
    choices: dict[str, Any] = _DEFAULTS | dict(given)
    tuned = {name: given[name] for name in ("batch_size", "learning_rate") if name in given}
    plan = recipes.make_plan(codec, device, steps, seconds, choices["seed"])
    plan = replace(adapting.adjust_plan(plan, given.get("rank")) if base else plan, **tuned)
    if base:
        model = adapting.describe_model(base, data)
    else:
        choices["network"] = given.get("network") or recipes.choose_size(codec, device, plan)
        form = (choices[name] for name in ("network", "recipe", "time_steps"))
        model = recipes.describe_model(data, codec, *form)
    return {
        **model,
        "plan": asdict(plan),
        "minutes": minutes,
        "choices": choices | {"batch_size": plan.batch_size, "learning_rate": plan.learning_rate},
        "data": {"shape": data.examples.shape, "fingerprint": data.fingerprint()},
    }


def _announce(description: Mapping[str, Any], model: Model, data: Dataset) -> None:
    minutes, steps = description["minutes"], description["plan"]["steps"]
    chosen = description["choices"]
    log.info(
        "Training %s (%s parameters) on %s examples of shape %s%s, for %s on %s.",
        "an adapter of " * ("rank" in chosen)
        + (chosen.get("init") or f"the {chosen['network']} network"),
        f"{sum(each.numel() for each in model.network.parameters() if each.requires_grad):,}",
        f"{len(data.examples):,}",
        "×".join(map(str, model.codec.data_shape)),
        f" in {len(data.class_names):,} classes" if data.class_names else "",
        " or at most ".join(
            filter(None, [minutes and f"{minutes:g} min", steps and f"{steps:,} steps"])
        ),
        model.device,
    )


def _preview(model: Model, path: Path) -> None:
    count = 16 if isinstance(model.codec, Pixels) else max(1, min(1000, 2**22 // model.dimensions))
    sample(model, path, count=count, steps=10, sampler="multistep", seed=0, force=True)


def _calibrate(
    model: Model, trainer: Trainer, deadline: float | None, report: Report
) -> Calibration | None:
    steps = DEFAULT_STEPS if isinstance(model.codec, Pixels) else VECTOR_STEPS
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
