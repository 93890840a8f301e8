"""From a user's sampling options to a solver and a denoiser."""

import logging
import shlex
from dataclasses import dataclass

from fairdraw.diffusion.calibration import DEFAULT_STEPS
from fairdraw.diffusion.calibration_store import CalibrationStore
from fairdraw.diffusion.codecs import Pixels
from fairdraw.diffusion.denoiser import Denoiser
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.solvers import FirstOrder, Multistep, Solver
from fairdraw.errors import UserError, require_between, require_choice

log = logging.getLogger(__name__)

SAMPLERS = ("auto", "calibrated", "multistep", "ddim", "ddpm")
_DDIM_STEPS = 50
_UNCALIBRATED_IMAGE_STEPS, VECTOR_STEPS = 20, 32


@dataclass(frozen=True)
class Sampler:
    """A model with a way to sample from it."""

    model: Model
    name: str
    solver: Solver
    denoiser: Denoiser
    guidance: float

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
) -> Sampler:
    """Set up a sampler.

    Args:
        name: "ddpm", "ddim", "multistep" or "calibrated". "auto" is the calibrated solver if one
            is stored for these options and passed its check, and else the multistep solver.
        steps: Network calls per sample. By default the most that the model is calibrated for;
            else 20 for images and 32 for vectors; 50 for DDIM; every time step for DDPM.
        guidance: The classifier-free guidance scale, of which 1 is none. By default, the model's.
        eta: DDIM's share of fresh noise, from 0 (the default) to 1.
        variance: DDPM's noise: "small" (β̃) or "large" (β). By default, the model's.
        clip: Whether to clip each clean estimate to [−1, 1]. By default DDPM and DDIM do as the
            model says, and the others do not.
    """
    name, length = name.lower(), len(model.schedule)
    require_choice("--sampler", name, SAMPLERS)
    require_choice("--variance", variance, ("small", "large"))
    require_between("--steps", steps, 1, length)
    require_between("--eta", eta, 0, 1)
    for option, value, owner in (("--eta", eta, "ddim"), ("--variance", variance, "ddpm")):
        if value is not None and name != owner:
            raise UserError(f"{option} belongs to one sampler. Add --sampler {owner}.")
    if clip and name == "calibrated":
        raise UserError("The calibrated solver is fitted without clipping. Leave out --clip.")
    guidance = model.guidance_scale(guidance)

    solver: Solver | None = None
    if name == "ddpm":
        large = model.large_variance if variance is None else variance == "large"
        solver = FirstOrder(model.schedule.trailing(steps or length), 1, large)
    elif name == "ddim":
        solver = FirstOrder(model.schedule.trailing(steps or min(_DDIM_STEPS, length)), eta or 0)
    elif name != "multistep" and not clip:
        solver = _stored_solver(model, steps, guidance, required=name == "calibrated")
        name = "calibrated"
    if solver is None:
        usual = _UNCALIBRATED_IMAGE_STEPS if isinstance(model.codec, Pixels) else VECTOR_STEPS
        steps = steps or min(usual, length)
        name, solver = "multistep", Multistep.spaced(model.schedule, steps, model.dimensions)
    if clip is None:
        clip = model.clip and isinstance(solver, FirstOrder)
    return Sampler(model, name, solver, model.denoiser(guidance, clip), guidance)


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
