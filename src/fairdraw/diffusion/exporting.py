"""`export`: an image model in the form that stock diffusers loads."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fairdraw.diffusion.codecs import Latent
from fairdraw.diffusion.loading import AnyModel, Source, as_model
from fairdraw.diffusion.model import Model
from fairdraw.errors import UserError
from fairdraw.files.atomic import move_model, refuse_overwrite, staging_folder
from fairdraw.training.run import Run

log = logging.getLogger(__name__)

_INDEX = "model_index.json"


@dataclass(frozen=True)
class Exported:
    """Without `pipeline`, only `unet` and `scheduler` are there. `classes` are in label order."""

    out: Path
    pipeline: bool
    classes: list[str]


def _obstacle(model: Model) -> str | None:
    if model.waveform or not model.makes_images:
        return "it makes sound or vectors, and UNet2DModel makes images"
    if isinstance(model.codec, Latent):
        return "diffusers has no class for its autoencoder"
    if model.captions:
        return "UNet2DModel has no layer for captions"
    if model.target == "flow":
        return "diffusers' DDIM cannot follow a flow's velocity"
    return None


def _stock_parts(model: Model) -> tuple[Any, Any]:
    from diffusers import DDIMScheduler, UNet2DModel

    config, channels = dict(model.blueprint["config"]), model.codec.shape[0]
    weights = {name.removeprefix("unet."): x for name, x in model.network.state_dict().items()}
    if config.get("out_channels", channels) > channels:
        log.warning("The learned variance is left out, as diffusers' DDIM cannot take it.")
        weights |= {
            name: x[:channels] for name, x in weights.items() if name.startswith("conv_out")
        }
    unet = UNet2DModel.from_config(config | {"out_channels": channels})
    unet.load_state_dict(weights)
    signal = 1 / (1 + model.schedule.sigmas**2)
    scheduler = DDIMScheduler(
        num_train_timesteps=len(signal),
        trained_betas=(1 - signal / np.append(1, signal[:-1])).tolist(),
        prediction_type=model.target,
        clip_sample=model.ddim_clip,
        timestep_spacing="trailing",
    )
    return unet, scheduler


def export(model: AnyModel | Source, out: Source, *, force: bool = False) -> Exported:
    """Write a `DDIMPipeline`. One with classes, which no stock pipeline takes, lacks the index."""
    model, out = as_model(model), Path(out).expanduser()
    if reason := _obstacle(model):
        raise UserError(f"{model.name} cannot be exported: {reason}. Use `fairdraw sample`.")
    if out.is_file() or Run(out).exists() or out.resolve() == Path(model.name).resolve():
        raise UserError(f"{out} is a file, a run or the model itself. Name a new folder as --out.")
    refuse_overwrite(out, force)
    from diffusers import DDIMPipeline

    pipeline, names = DDIMPipeline(*_stock_parts(model)), list(model.class_names)
    with staging_folder(out) as staging:
        pipeline.save_pretrained(staging)
        if names:
            (staging / _INDEX).unlink()
        move_model(staging, out, _INDEX)
    if model.codec.shape != tuple(model.codec.data_shape):
        log.warning("Its images are padded. Keep their first %d×%d.", *model.codec.data_shape[1:])
    return Exported(out, not names, names)
