"""What `train` does for diffusion models, flows, VAEs and vocoders."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion import adapting, planning
from fairdraw.diffusion.calibration import DEFAULT_STEPS, Effort, calibrate
from fairdraw.diffusion.calibration_store import Calibration
from fairdraw.diffusion.loading import as_model, load_model
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.objective import objective_for
from fairdraw.diffusion.samplers import VECTOR_STEPS
from fairdraw.diffusion.sampling import sample
from fairdraw.diffusion.vocoding import vocode
from fairdraw.errors import refuse_options
from fairdraw.files.datasets import Dataset
from fairdraw.progress import Report
from fairdraw.training import team
from fairdraw.training.loop import Trainer
from fairdraw.training.plan import Plan
from fairdraw.training.run import Run, part_of
from fairdraw.training.supervise import supervise

log = logging.getLogger(__name__)


_PREVIEW_SECONDS = 3
# Denoiser calls per example trained on that come to about a twentieth of the training's work.
_CALIBRATION_CALLS_PER_EXAMPLE = 0.15


def begin(
    data: Any,
    choices: Mapping[str, Any],
    reading: Mapping[str, Any],
    device: torch.device,
    minutes: float | None,
    steps: int | None,
) -> planning.Prepared:
    """The state holds, as constants, the weights that --init or --vae gives."""
    refuse_options(choices, ("vocabulary", "length"), "This data is not read as text")
    source = choices.get("init") or choices.get("vae")
    base = as_model(load_model(source, device=str(device))) if source else None
    reading = planning.reading_options(choices, reading, base, device)
    dataset = planning.read_data(data, reading)
    description = planning.describe_run(dataset, base, device, choices, minutes, steps)
    weights = adapting.frozen_weights(base.network) if base else {}
    return description | {"reading": reading}, dataset, adapting.as_constants(weights)


def fit(
    run: Run, prepared: planning.Prepared, resume: bool, device: torch.device, report: Report
) -> tuple[Trainer, Calibration | None]:
    """Train, and calibrate the solver in the time that is left."""
    description, data, state = prepared
    assert isinstance(data, Dataset)
    model, dataset, trainer = _trainer(description, data, state, device)
    if resume:
        trainer.restore(state)
    trainer.constants = adapting.frozen_weights(model.network)
    state.clear()  # else a copy of the checkpoint stays in memory for the whole run
    planning.announce(description, model, _summary(model, dataset))

    def averaged() -> Model:
        ready = Model.from_run(description, trainer.state())
        ready.name, ready.calibrations = str(run.folder), run.calibrations
        ready.network.to(device)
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
    trainer.seconds = time.monotonic() - started
    return trainer, calibration


def _trainer(
    description: Mapping[str, Any],
    data: Dataset,
    state: Mapping[str, np.ndarray],
    device: torch.device,
) -> tuple[Model, Dataset, Trainer]:
    plan, chosen = Plan(**description["plan"]), description["choices"]
    torch.default_generator.manual_seed(plan.seed)
    model = Model.from_description(description)
    adapting.load_constants(model.network, state)
    if chosen.get("rank"):
        adapting.attach_adapter(model, chosen["rank"], plan.seed)
    data = data if model.waveform else model.conformed(data, "The data")
    return model, data, Trainer(model.network.to(device), objective_for(model, data), plan)


def _summary(model: Model, data: Dataset) -> str:
    if data.rate:
        return f"{len(data.examples) / data.rate:,.0f} seconds of sound"
    return f"{len(data.examples):,} examples of shape {'×'.join(map(str, model.codec.data_shape))}"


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
