"""Training that starts from a model: all its weights, or a LoRA adapter beside them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.diffusion.model import Model
from fairdraw.errors import UserError
from fairdraw.files.adapters import Adapter
from fairdraw.files.datasets import Dataset
from fairdraw.files.names import listing
from fairdraw.nets import lora
from fairdraw.nets.stock_unet import StockUNet
from fairdraw.training.plan import Plan
from fairdraw.training.run import part_of


def reading_for(
    base: Conditioned, asked: Mapping[str, Any], keeps_conditions: bool
) -> dict[str, Any]:
    """The options that read data in the model's form."""
    reading = dict(asked)
    if isinstance(base, Model) and base.waveform:
        if reading.setdefault("rate", base.waveform.rate) != base.waveform.rate:
            raise UserError(f"{base.name} is for {base.waveform.rate} Hz. Leave out --rate.")
    elif base.makes_images:
        sides = tuple(base.codec.data_shape[1:])
        if tuple(reading.setdefault("size", sides)) != sides:
            raise UserError(f"{base.name} is for {sides[0]}×{sides[1]} images. Leave out --size.")
    if keeps_conditions:
        if not base.class_counts and (reading.get("use_classes") or "labels" in reading):
            raise UserError(f"{base.name} has no classes to train. Leave out the labels.")
        reading |= {"use_classes": bool(base.class_counts), "use_captions": bool(base.captions)}
    return reading


def describe_model(base: Model, data: Dataset) -> dict[str, Any]:
    """For a model that keeps the form of `base`, with the data's classes or captions."""
    if base.waveform:
        return base.describe()
    data, names = base.conformed(data, "The data"), base.class_names
    if names and data.labels is None:
        raise UserError(
            f"The model has classes, so give each example one of: {listing(names)}. Use --labels, "
            "or two or more subfolders with such names."
        )
    if base.captions and not data.captions:
        raise UserError("The model has captions, so give the images some in a metadata.csv.")
    counts = [] if data.labels is None else np.bincount(data.labels, minlength=len(names)).tolist()
    captions = base.captions and base.captions.with_examples(data.captions)
    own = dict(zip(names, counts, strict=True))
    return replace(base, class_counts=own, captions=captions).describe()


def adjust_plan(plan: Plan, rank: int | None) -> Plan:
    """Small steps that keep what the model knows."""
    rate, batch_size = 1e-3 if rank else 1e-4, max(8, plan.batch_size // 4)
    return replace(plan, optimiser="adamw", learning_rate=rate, batch_size=batch_size)


def attach_adapter(model: Model, rank: int, seed: int) -> None:
    network, shapes = model.network, lora.adaptable(model.network)
    free = {
        name: x
        for name, x in shapes.items()
        if network.get_parameter(f"{name}.weight").requires_grad
    }
    lora.attach(network, lora.new_factors(free, rank, seed), lora.SCALE)


def frozen_weights(network: torch.nn.Module) -> dict[str, np.ndarray]:
    """What a run must store beside its trainable weights, to stand without its base model."""
    tensors = network.state_dict(keep_vars=True)
    return {name: x.numpy(force=True) for name, x in tensors.items() if not x.requires_grad}


def as_constants(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"constants/{name}": weight for name, weight in weights.items()}


def load_constants(network: torch.nn.Module, state: Mapping[str, np.ndarray]) -> None:
    given = {name: torch.tensor(x) for name, x in part_of(state, "constants").items()}
    network.load_state_dict(given, strict=False)


def export_adapter(
    model: Model, weights: Mapping[str, np.ndarray], base: str, folder: Path
) -> None:
    """For peft to put on diffusers' `UNet2DModel`."""
    prefix = "unet." * isinstance(model.network, StockUNet)
    layers = {name.removeprefix(prefix): x for name, x in lora.factors_among(weights).items()}
    rank = len(next(iter(layers.values())).down)
    Adapter(layers, lora.SCALE * rank, base, task=None).write(folder)
