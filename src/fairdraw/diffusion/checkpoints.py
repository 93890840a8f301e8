"""Reading a diffusers DDPM checkpoint."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fairdraw.diffusion.codecs import Pixels
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.schedule import Schedule, Variance
from fairdraw.errors import UserError, require_choice
from fairdraw.files.hub import find_model_file, read_model_json
from fairdraw.nets.stock_unet import StockUNet
from fairdraw.nets.unet import UNet, UNetConfig, with_current_names

_WEIGHT_FILES = [
    f"{folder}diffusion_pytorch_model.{ending}"
    for ending in ("safetensors", "bin")
    for folder in ("unet/", "")
]


def schedule_from_diffusers(config: Mapping[str, Any]) -> Schedule:
    """The schedule that diffusers' `DDPMScheduler` builds from this configuration."""
    length, kind = config.get("num_train_timesteps", 1000), config.get("beta_schedule")
    start, end = config.get("beta_start", 1e-4), config.get("beta_end", 0.02)
    if config.get("trained_betas") is not None:
        schedule = Schedule.from_betas(config["trained_betas"])
    elif kind == "linear":
        schedule = Schedule.from_betas(np.linspace(start, end, length))
    elif kind == "scaled_linear":
        schedule = Schedule.from_betas(np.linspace(start**0.5, end**0.5, length) ** 2)
    elif kind == "sigmoid":
        rise = 1 / (1 + np.exp(-np.linspace(-6, 6, length)))
        schedule = Schedule.from_betas(start + (end - start) * rise)
    elif kind == "squaredcos_cap_v2":
        schedule = Schedule.cosine(length)
    else:
        raise UserError(
            f"The scheduler {config.get('_class_name')} with beta_schedule {kind!r} is not a "
            "DDPM noise schedule that fairdraw knows. Use a DDPM checkpoint."
        )
    if config.get("rescale_betas_zero_snr"):
        root = (1 + schedule.sigmas**2) ** -0.5
        schedule = Schedule.from_signal((root[0] * (root - root[-1]) / (root[0] - root[-1])) ** 2)
    return schedule


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        safe = path.suffix == ".safetensors"
        weights = load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(
            f"{path} is damaged, or holds more than weights. Fetch the model again."
        ) from error
    return {name: tensor.float() for name, tensor in with_current_names(weights).items()}


def _load_network(name: str, config: Mapping[str, Any]) -> nn.Module:
    if not (path := find_model_file(name, _WEIGHT_FILES)):
        raise UserError(f"{name} has no diffusion_pytorch_model.safetensors. Fetch it again.")
    ours = UNetConfig.from_diffusers(config)
    with torch.device("meta" if ours else "cpu"):
        network = UNet(ours) if ours else StockUNet(config)
    try:
        holder = network.unet if isinstance(network, StockUNet) else network
        holder.load_state_dict(_read_weights(path), assign=True)
    except RuntimeError as error:
        detail = " ".join(str(error).split())[:300]
        raise UserError(f"The weights of {name} do not fit its config.json: {detail}") from error
    return network


def _variance(config: Mapping[str, Any], kind: str) -> Variance:
    if kind == "learned_range" and config.get("out_channels") == 2 * config.get("in_channels", 3):
        return "learned"
    return "large" if kind.startswith("fixed_large") else "small"


def load_checkpoint(name: str) -> Model:
    """A pixel-space `UNet2DModel` and its scheduler, from a folder or the hub."""
    config = read_model_json(name, ["unet/config.json", "config.json"])
    if config is None or config.get("_class_name") != "UNet2DModel":
        raise UserError(
            f"{name} is neither a fairdraw run nor a diffusers checkpoint with a UNet2DModel. "
            "Give the folder that `fairdraw train` wrote, or a name like google/ddpm-cifar10-32."
        )
    if {"vae", "vqvae", "mel"} & set(read_model_json(name, ["model_index.json"]) or ()):
        raise UserError(f"{name} does not diffuse pixels. Use a DDPM checkpoint that does.")
    scheduler = read_model_json(name, ["scheduler/scheduler_config.json", "scheduler_config.json"])
    if scheduler is None or not config.get("sample_size"):
        raise UserError(
            f"{name} does not say its noise schedule or its sample_size. Save the whole pipeline."
        )
    schedule, target = (
        schedule_from_diffusers(scheduler),
        scheduler.get("prediction_type", "epsilon"),
    )
    require_choice(f"The prediction_type of {name}", target, ("epsilon", "v_prediction", "sample"))
    if schedule.ends_without_signal and target == "epsilon":
        raise UserError(
            f"{name} predicts noise, and its schedule ends with no signal. There the noise is the "
            "input itself and says nothing of the image. Such a schedule needs v_prediction."
        )
    sides = np.broadcast_to(config["sample_size"], 2).tolist()
    network = _load_network(name, config)
    ours = isinstance(network, UNet) and {"kind": "unet", "config": asdict(network.config)}
    return Model(
        network,
        schedule,
        target,
        Pixels([config.get("in_channels", 3), *sides]),
        {str(index): 1 for index in range(config.get("num_class_embeds") or 0)},
        clip=scheduler.get("clip_sample", False),
        ddim_clip=scheduler.get("clip_sample", False),
        variance=_variance(config, str(scheduler.get("variance_type"))),
        identity=json.dumps({k: v for k, v in config.items() if k[0] != "_"}, sort_keys=True),
        blueprint=ours or {"kind": "diffusers", "config": config},
    )
