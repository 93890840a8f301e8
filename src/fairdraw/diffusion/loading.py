"""From a run folder or a checkpoint's name to a model."""

import os
from pathlib import Path

from fairdraw.diffusion.checkpoints import load_checkpoint
from fairdraw.diffusion.conditioning import PRECISIONS
from fairdraw.diffusion.discrete.model import TOKEN_METHODS, TokenModel
from fairdraw.diffusion.model import METHODS, Model
from fairdraw.errors import UserError, require_choice
from fairdraw.training.devices import choose_device
from fairdraw.training.run import Run

Source = str | os.PathLike[str]
AnyModel = Model | TokenModel


def load_model(
    source: Source, *, device: str | None = None, precision: str = "float32"
) -> AnyModel:
    """Open a run folder (its averaged weights), or a diffusers DDPM checkpoint.

    Args:
        source: A folder, or a name on the Hugging Face hub.
        device: Such as "cpu" or "cuda:1". By default, the best present.
        precision: "float32", or "float16" or "bfloat16" for mixed precision on a GPU.
    """
    require_choice("--precision", precision, PRECISIONS)
    place, run = choose_device(device), Run(Path(source).expanduser())
    model: AnyModel
    if run.exists():
        description, state = run.read(METHODS + TOKEN_METHODS, ("average/", "constants/"))
        if not description["step"] or "tokenizer_plan" in description:
            raise UserError(f"{source} has saved no training yet. Wait, or train with --resume.")
        if description["method"] in TOKEN_METHODS:
            model = TokenModel.from_run(description, state)
        else:
            model = Model.from_run(description, state)
            model.calibrations = run.calibrations
    else:
        model = load_checkpoint(os.fspath(source))
    model.network.to(place).eval().requires_grad_(False)
    model.name, model.precision = os.fspath(source), precision
    return model


def opened(model: AnyModel | Source) -> AnyModel:
    return model if isinstance(model, AnyModel) else load_model(model)


def as_model(model: AnyModel | Source) -> Model:
    """For what only the continuous family can do."""
    if isinstance(model := opened(model), TokenModel):
        raise UserError(f"{model.name} is a model of tokens. Only sample and evaluate take those.")
    return model
