"""From a user's sampling options to a solver and a denoiser."""

import logging
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np

from fairdraw.diffusion.calibration import DEFAULT_STEPS
from fairdraw.diffusion.calibration_store import CalibrationStore
from fairdraw.diffusion.denoiser import Denoiser
from fairdraw.diffusion.editing import Edit
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.solvers import AlongScore, Direct, FirstOrder, Multistep, Solver
from fairdraw.errors import UserError, require_between, require_choice

log = logging.getLogger(__name__)

SAMPLERS = ("auto", "calibrated", "multistep", "ddim", "ddpm", "sde", "ode")
_DDIM_STEPS, _EULER_STEPS = 50, 200
# Filling in visits each level several times, so that the new part comes to fit the old.
_FILLING_STEPS, _VISITS = 100, 5
_UNCALIBRATED_IMAGE_STEPS, VECTOR_STEPS = 20, 32


@dataclass(frozen=True)
class Sampler:
    """A model with a way to sample from it."""

    model: Model
    name: str
    solver: Solver
    denoiser: Denoiser
    guidance: float
    edit: Edit | None = None

    @property
    def steps(self) -> int:
        return len(self.solver.sigmas)


def choose_sampler(
    model: Model,
    name: str = "auto",
    *,
    steps: int | None = None,
    guidance: float | None = None,
    eta: float | None = None,
    variance: str | None = None,
    clip: bool | None = None,
    edit: Edit | None = None,
) -> Sampler:
    """Set up a sampler.

    Args:
        name: "ddpm", "ddim", "sde", "ode", "multistep" or "calibrated". "auto" is the calibrated
            solver if one is stored for these options and passed its check, and else the multistep
            solver. With a mask it is DDPM with repeated levels, and for a VAE just its decoder.
        steps: Network calls per sample. By default the most that the model is calibrated for;
            else 20 for images and 32 for vectors; 50 for DDIM; 200 for the SDE and the ODE; every
            time step for DDPM; 100 with a mask.
        guidance: The classifier-free guidance scale, of which 1 is none. By default, the model's.
        eta: DDIM's share of fresh noise, from 0 (the default) to 1.
        variance: DDPM's noise: "small" (β̃), "large" (β) or "learned". By default, the model's.
        clip: Whether to clip each clean estimate to [−1, 1]. By default DDPM and DDIM do as the
            model says, and the others do not.
        edit: Given examples to start from. No calibration applies then.
    """
    name, length = name.lower(), len(model.schedule)
    require_choice("--sampler", name, SAMPLERS)
    require_choice("--variance", variance, ("small", "large", "learned"))
    if variance == "learned" != model.variance:
        raise UserError(f"{model.name} has not learned a variance. Choose small or large.")
    require_between("--steps", steps, 1, length)
    require_between("--eta", eta, 0, 1)
    for option, value, owner in (("--eta", eta, "ddim"), ("--variance", variance, "ddpm")):
        if value is not None and name != owner:
            raise UserError(f"{option} belongs to one sampler. Add --sampler {owner}.")
    if clip and name == "calibrated":
        raise UserError("The calibrated solver is fitted without clipping. Leave out --clip.")
    if name == "calibrated" and (edit or model.method == "vae"):
        raise UserError("A calibration is fitted for plain diffusion only. Leave out --sampler.")
    guidance, schedule = model.guidance_scale(guidance), model.schedule
    if edit:
        schedule = schedule.up_to(edit.highest_level(model))

    def levels(usual: int) -> int:
        return min(steps or usual, len(schedule))

    solver: Solver | None = None
    kind: Any = variance or model.variance
    if name == "auto" and edit and edit.masks is not None:
        calls = steps or _FILLING_STEPS
        count = min(max(calls // _VISITS, min(calls, 10)), len(schedule))
        sigmas = Multistep.spaced(schedule, count, model.dimensions).sigmas
        name, solver = "repaint", FirstOrder(sigmas[np.arange(calls) * count // calls], 1)
        clip = model.is_bounded if clip is None else clip
    elif name == "auto" and model.method == "vae":
        name, solver = "decoder", Direct(schedule.sigmas[-1:])
    elif name == "ddpm":
        solver = FirstOrder(schedule.trailing(levels(length)), 1, kind)
    elif name == "ddim":
        solver = FirstOrder(schedule.trailing(levels(_DDIM_STEPS)), eta or 0)
    elif name in ("sde", "ode"):
        solver = AlongScore(Multistep.fine(schedule, levels(_EULER_STEPS)).sigmas, name == "sde")
    elif name != "multistep" and not (clip or edit):
        solver = _stored_solver(model, steps, guidance, required=name == "calibrated")
        name = "calibrated"
    if solver is None:
        usual = _UNCALIBRATED_IMAGE_STEPS if model.makes_images else VECTOR_STEPS
        name, solver = "multistep", Multistep.spaced(schedule, levels(usual), model.dimensions)
    if clip is None:
        clip = {"ddpm": model.clip, "ddim": model.ddim_clip}.get(name, False)
    return Sampler(model, name, solver, model.denoiser(guidance, clip), guidance, edit)


def _stored_solver(
    model: Model, steps: int | None, guidance: float, required: bool
) -> Solver | None:
    store = CalibrationStore(model, guidance)
    steps = steps or max(store.step_counts(), default=DEFAULT_STEPS)
    if stored := store.load(steps):
        solver, calibration = stored
        if calibration.helps or required:
            return solver
        log.info("Using the uncalibrated solver: the stored calibration was no gain in its check.")
        return None
    command = f"fairdraw calibrate {shlex.quote(model.name)} --steps {steps}"
    if guidance != model.guidance_scale(None):
        command += f" --guidance {guidance!r}"
    if model.precision != "float32":
        command += f" --precision {model.precision}"
    if required:
        raise UserError(f"There is no calibration for these options. Run `{command}` first.")
    if steps <= 2 * DEFAULT_STEPS:
        log.info(
            "Using the uncalibrated solver. After `%s`, %d steps are typically as accurate as "
            "%d are now.", command, steps, round(1.7 * steps),
        )  # fmt: skip
    else:
        log.info("Using the uncalibrated solver. At %d steps, calibrating gains little.", steps)
    return None
