"""Training that starts from a model: all its weights, or a LoRA adapter beside them."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion.codecs import Pixels, Standardised
from fairdraw.diffusion.model import Model
from fairdraw.errors import UserError
from fairdraw.files.adapters import Adapter
from fairdraw.files.datasets import Dataset
from fairdraw.files.names import listing
from fairdraw.nets import lora
from fairdraw.nets.stock_unet import StockUNet
from fairdraw.training.plan import Plan


def reading_for(base: Model, asked: Mapping[str, Any]) -> dict[str, Any]:
    """The options that read data in the model's form."""
    reading = dict(asked)
    if isinstance(base.codec, Pixels):
        sides = tuple(base.codec.data_shape[1:])
        if reading.setdefault("size", sides) != sides:
            raise UserError(f"{base.name} is for {sides[0]}×{sides[1]} images. Leave out --size.")
    if not base.class_counts:
        if "labels" in reading or reading.get("use_classes"):
            raise UserError(f"{base.name} has no classes to train. Leave out the labels.")
        reading["use_classes"] = False
    return reading


def conformed(data: Dataset, model: Model) -> Dataset:
    """The data with the model's channels and its numbering of classes."""
    examples, shape, codec = data.examples, tuple(model.codec.data_shape), model.codec
    if examples.shape[1:] == (1, *shape[1:]):
        examples = np.broadcast_to(examples, (len(examples), *shape))
    if examples.shape[1:] != shape:
        raise UserError(
            f"The model makes examples of shape {shape}, and these have {examples.shape[1:]}. "
            "Convert them, or start from another model."
        )
    if isinstance(codec, Standardised) and data.columns not in ((), tuple(codec.columns)):
        raise UserError(f"The model has the columns {listing(codec.columns)}. Give the same.")
    if not (names := tuple(model.class_names)):
        return replace(data, examples=examples)
    if data.labels is None or not set(data.class_names) <= set(names):
        raise UserError(
            f"The model has classes, so give each example one of: {listing(names)}. Use --labels, "
            "or two or more subfolders with such names."
        )
    indices = np.array([names.index(name) for name in data.class_names])
    return replace(data, examples=examples, labels=indices[data.labels], class_names=names)


def describe_model(base: Model, data: Dataset) -> dict[str, Any]:
    """As `recipes.describe_model`, for a model that keeps the form of `base`."""
    codec, labels, names = base.codec, conformed(data, base).labels, base.class_names
    if isinstance(codec, Pixels) and data.pixel_range:
        codec = replace(codec, pixel_range=[float(end) for end in data.pixel_range])
    counts = [] if labels is None else np.bincount(labels, minlength=len(names)).tolist()
    return {
        "method": "diffusion",
        "network": base.blueprint,
        "codec": {"kind": type(codec).__name__.lower(), "config": asdict(codec)},
        "sigmas": base.schedule.sigmas.tolist(),
        "target": base.target,
        "class_counts": dict(zip(names, counts, strict=True)),
        "guidance": base.guidance,
        "sampling": {"clip": base.clip, "large_variance": base.large_variance},
    }


def adjust_plan(plan: Plan, rank: int | None) -> Plan:
    """Small steps that keep what the model knows."""
    rate, batch_size = 1e-3 if rank else 1e-4, max(8, plan.batch_size // 4)
    return replace(plan, optimiser="adamw", learning_rate=rate, batch_size=batch_size)


def attach_adapter(model: Model, rank: int, seed: int) -> None:
    layers = lora.new_factors(lora.adaptable(model.network), rank, seed)
    lora.attach(model.network, layers, lora.SCALE)


def frozen_weights(network: torch.nn.Module) -> dict[str, np.ndarray]:
    """What a run must store beside its trainable weights, to stand without its base model."""
    tensors = network.state_dict(keep_vars=True)
    return {name: x.numpy(force=True) for name, x in tensors.items() if not x.requires_grad}


def export_adapter(
    model: Model, weights: Mapping[str, np.ndarray], base: str, folder: Path
) -> None:
    """For peft to put on diffusers' `UNet2DModel`."""
    prefix = "unet." * isinstance(model.network, StockUNet)
    layers = {name.removeprefix(prefix): x for name, x in lora.factors_among(weights).items()}
    rank = len(next(iter(layers.values())).down)
    Adapter(layers, lora.SCALE * rank, base, task=None).write(folder)
