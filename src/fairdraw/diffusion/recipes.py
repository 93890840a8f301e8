"""Choosing a network, a noise schedule and a training plan for the data, device and budget."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion.codecs import Codec, Pixels, Standardised
from fairdraw.diffusion.schedule import Schedule
from fairdraw.errors import UserError
from fairdraw.files.classes import MAX_CLASSES
from fairdraw.files.datasets import Dataset
from fairdraw.nets.catalogue import build_network
from fairdraw.nets.mlp import MLPConfig
from fairdraw.nets.unet import UNetConfig
from fairdraw.training.plan import Plan

RECIPES = ("default", "ddpm")
_IMAGE_GUIDANCE = 1.5


@dataclass(frozen=True)
class Size:
    """A U-Net's widths from the finest level (the last repeats), and an MLP's one width."""

    widths: tuple[int, ...]
    layers: int
    mlp_width: int
    # A budget that shows fewer examples than this gets the next smaller network.
    examples_needed: int


SIZES = {
    "tiny": Size((32, 32, 64), 1, 64, 0),
    "small": Size((32, 64, 64, 128), 1, 128, 60_000),
    "medium": Size((64, 128, 128, 256), 1, 256, 400_000),
    "large": Size((128, 256), 2, 512, 2_000_000),
}


def choose_codec(data: Dataset) -> Codec:
    if data.pixel_range is None:
        return Standardised.fit(data.examples, data.columns)
    shape = data.examples.shape[1:]
    # Halve until the longer side is at most 8, at least once.
    halvings = max(1, math.ceil(math.log2(max(shape[1:]) / 8)))
    return Pixels(shape, 2**halvings, [float(end) for end in data.pixel_range])


def describe_network(codec: Codec, classes: int, size: Size) -> dict[str, Any]:
    # One more embedding stands for "no class".
    embeddings = classes + 1 if classes else None
    if isinstance(codec, Standardised):
        mlp = MLPConfig(codec.shape[0], size.mlp_width, 2 + size.layers, embeddings)
        return {"kind": "mlp", "config": asdict(mlp)}
    channels, *sides = codec.shape
    levels = codec.multiple.bit_length()
    unet = UNetConfig(
        sample_size=sides,
        block_out_channels=(size.widths + size.widths[-1:] * levels)[:levels],
        down_block_types=["DownBlock2D"] * levels,
        up_block_types=["UpBlock2D"] * levels,
        in_channels=channels,
        out_channels=channels,
        layers_per_block=size.layers,
        attention_head_dim=32,
        attn_norm_num_groups=8,
        norm_num_groups=8,
        num_class_embeds=embeddings,
        resnet_time_scale_shift="scale_shift",
    )
    return {"kind": "unet", "config": asdict(unet)}


def _batch_sizes(codec: Codec, device: torch.device) -> tuple[int, int]:
    """Examples per step, and per pass."""
    on_cpu = device.type == "cpu"
    if isinstance(codec, Standardised):
        batch = 512 if on_cpu else 2048
        return batch, max(1, min(batch, 2**24 // codec.shape[0]))
    pixels = math.prod(codec.shape[1:])
    batch = (64 if pixels <= 256 else 32 if pixels <= 1024 else 16) if on_cpu else 128
    return batch, max(1, min(batch, (2**15 if on_cpu else 2**17) // pixels))


def _examples_per_second(codec: Codec, size: Size, device: torch.device) -> float:
    network = build_network(describe_network(codec, 0, size)).to(device)
    inputs = torch.ones(_batch_sizes(codec, device)[1], *codec.shape, device=device)
    durations = []
    for _ in range(3):  # the first pass may compile kernels
        started = time.perf_counter()
        network(inputs, inputs.new_zeros(len(inputs))).square().mean().backward()
        next(network.parameters()).sum().item()  # waits for the device
        durations.append(time.perf_counter() - started)
    return len(inputs) / min(durations)


def useful_steps(data: Dataset) -> int:
    """Past about this many steps, a model of few examples mostly learns to copy them."""
    return max(1500, 6 * len(data.examples))


def choose_size(codec: Codec, device: torch.device, plan: Plan) -> str:
    """The largest network that gets to see enough examples, by timing it on this device.

    A plan in steps consults no clock, so that its seed fixes its result.
    """
    if (seconds := plan.seconds) is None:
        return "small" if device.type == "cpu" else "medium"
    scale = 30 if isinstance(codec, Standardised) else 1
    chosen, seen = "tiny", (plan.steps or math.inf) * plan.batch_size
    for name, size in SIZES.items():
        needed = scale * size.examples_needed
        if seen >= needed:  # a larger network is no faster, so else it need not be timed
            seen = min(seen, seconds * _examples_per_second(codec, size, device))
        if seen < needed:
            break
        chosen = name
    return chosen


def describe_model(
    data: Dataset, codec: Codec, size: str, recipe: str, time_steps: int
) -> dict[str, Any]:
    """What a run stores of its model, and `Model.from_description` reads."""
    if len(data.class_names) > MAX_CLASSES:
        raise UserError(
            f"There are over {MAX_CLASSES:,} classes. Check --labels, or pass --no-classes."
        )
    are_images = isinstance(codec, Pixels)
    # Larger images keep their layout up to higher noise.
    median = 0.6 * (math.prod(codec.shape[1:]) / 1024) ** 0.25 if are_images else 0.5
    classic = recipe == "ddpm"
    schedule = (
        Schedule.linear(time_steps) if classic else Schedule.logistic(time_steps, median, 0.75)
    )
    counts = [] if data.labels is None else np.bincount(data.labels).tolist()
    return {
        "method": "diffusion",
        "network": describe_network(codec, len(counts), SIZES[size]),
        "codec": {"kind": "pixels" if are_images else "standardised", "config": asdict(codec)},
        "sigmas": schedule.sigmas.tolist(),
        "target": "epsilon" if classic else "v_prediction",
        "class_counts": dict(zip(data.class_names, counts, strict=True)),
        # Guidance trades variety for typical examples, which would misstate a table's law.
        "guidance": (_IMAGE_GUIDANCE if are_images else 1.0) if counts else None,
    }


def make_plan(
    codec: Codec,
    device: torch.device,
    steps: int | None,
    seconds: float | None,
    seed: int,
) -> Plan:
    batch, micro_batch = _batch_sizes(codec, device)
    return Plan(
        steps=steps,
        seconds=seconds,
        batch_size=batch,
        micro_batch_size=micro_batch,
        optimiser="muon",
        learning_rate=0.02,
        warmup_steps=40,
        seed=seed,
    )
