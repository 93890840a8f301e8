"""From a run folder or a checkpoint's name to a model."""

import os
from pathlib import Path

from fairdraw.diffusion.checkpoints import load_checkpoint
from fairdraw.diffusion.model import METHODS, PRECISIONS, Model
from fairdraw.errors import UserError, require_choice
from fairdraw.training.devices import choose_device
from fairdraw.training.run import Run

Source = str | os.PathLike[str]


def load_model(source: Source, *, device: str | None = None, precision: str = "float32") -> Model:
    """Open a run folder (its averaged weights), or a diffusers DDPM checkpoint.

    Args:
        source: A folder, or a name on the Hugging Face hub.
        device: Such as "cpu" or "cuda:1". By default, the best present.
        precision: "float32", or "float16" or "bfloat16" for mixed precision on a GPU.
    """
    require_choice("--precision", precision, PRECISIONS)
    place, run = choose_device(device), Run(Path(source).expanduser())
    if run.exists():
        description, state = run.read(METHODS, ("average/", "constants/"))
        if not description["step"]:
            raise UserError(f"{source} has saved no training yet. Wait, or train with --resume.")
        model = Model.from_run(description, state)
        model.calibrations = run.calibrations
    else:
        model = load_checkpoint(os.fspath(source))
    model.network.to(place).eval().requires_grad_(False)
    model.name, model.precision = os.fspath(source), precision
    return model


def as_model(model: Model | Source) -> Model:
    return model if isinstance(model, Model) else load_model(model)
