"""Choosing a codec, a network, a noise schedule and a plan for the data, device and budget."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion.captions import Captions
from fairdraw.diffusion.codecs import Codec, Latent, Pixels, Standardised, describe_codec
from fairdraw.diffusion.objective import CROP
from fairdraw.diffusion.schedule import Schedule
from fairdraw.diffusion.spectrograms import Waveform
from fairdraw.errors import UserError
from fairdraw.files.classes import MAX_CLASSES
from fairdraw.files.datasets import Dataset
from fairdraw.nets.autoencoder import AutoencoderConfig
from fairdraw.nets.catalogue import build_network
from fairdraw.nets.cost import seconds_to_train
from fairdraw.nets.mlp import MLPConfig
from fairdraw.nets.unet import UNetConfig
from fairdraw.nets.wavegrad import WaveGradConfig
from fairdraw.training.plan import Plan

RECIPES = ("default", "ddpm", "improved")
_IMAGE_GUIDANCE = 1.5
_CODES_MEASURED = 500


@dataclass(frozen=True)
class Size:
    """A U-Net's widths from the finest level (the last repeats), and an MLP's one width."""

    widths: tuple[int, ...]
    layers: int
    mlp_width: int
    # A budget that shows fewer examples than this gets the next smaller network.
    examples_needed: int

    def levels(self, count: int) -> tuple[int, ...]:
        return (self.widths + self.widths[-1:] * count)[:count]


SIZES = {
    "tiny": Size((32, 32, 64), 1, 64, 0),
    "small": Size((32, 64, 64, 128), 1, 128, 60_000),
    "medium": Size((64, 128, 128, 256), 1, 256, 400_000),
    "large": Size((128, 256), 2, 512, 2_000_000),
}


def _multiple(shape: tuple[int, ...]) -> int:
    """Halve until the longer side is at most 8, at least once."""
    return 2 ** max(1, math.ceil(math.log2(max(shape[1:], default=1) / 8)))


def choose_codec(data: Dataset, vae: Latent | None, downscale: int | None) -> Codec | Waveform:
    if data.rate:
        return Waveform.at(data.rate)
    if vae:
        rows = np.random.default_rng(0).permutation(len(data.examples))[:_CODES_MEASURED]
        codes = torch.cat(
            [vae.encode(data.values(rows[at : at + 8])) for at in range(0, len(rows), 8)]
        )
        by_channel = codes.transpose(0, 1).flatten(1)
        # One scale for all, so that a channel which the autoencoder hardly uses stays faint.
        scale = max(by_channel.var(1, correction=0).mean().sqrt().item(), 1e-3)
        return replace(
            vae, mean=by_channel.mean(1).tolist(), scale=scale, multiple=_multiple(vae.shape)
        )
    if data.pixel_range is None:
        if downscale:
            raise UserError("--downscale applies to images, and this data is vectors.")
        return Standardised.fit(data.examples, data.columns)
    return Pixels(shape := data.examples.shape[1:], downscale or _multiple(shape))


def describe_denoiser(
    codec: Codec, size: Size, classes: int = 0, caption_width: int | None = None, outputs: int = 1
) -> dict[str, Any]:
    # One more embedding stands for "no class".
    embeddings = classes + 1 if classes else None
    channels, *sides = codec.shape
    if not sides:
        width = size.mlp_width * (2 if isinstance(codec, Latent) else 1)
        mlp = MLPConfig(channels, width, 2 + size.layers, embeddings, caption_width, outputs)
        return {"kind": "mlp", "config": asdict(mlp)}
    levels = codec.multiple.bit_length()
    unet = UNetConfig(
        sample_size=sides,
        # Codes are few and dense, so they skip the narrowest level.
        block_out_channels=size.levels(levels + isinstance(codec, Latent))[-levels:],
        down_block_types=["DownBlock2D"] * levels,
        up_block_types=["UpBlock2D"] * levels,
        in_channels=channels,
        out_channels=outputs * channels,
        layers_per_block=size.layers,
        attention_head_dim=32,
        attn_norm_num_groups=8,
        norm_num_groups=8,
        num_class_embeds=embeddings,
        resnet_time_scale_shift="scale_shift",
    )
    if caption_width:
        return {"kind": "captioned_unet", "config": asdict(unet) | {"caption_width": caption_width}}
    return {"kind": "unet", "config": asdict(unet)}


def _describe_autoencoder(codec: Codec, size: Size, downscale: int | None) -> dict[str, Any]:
    if len(codec.shape) == 1:
        config = AutoencoderConfig(codec.shape, [size.mlp_width] * 3, min(32, codec.shape[0]), True)
    else:
        latent = max(4, downscale) if downscale else 32 * codec.shape[0]
        widths = size.levels(codec.multiple.bit_length())
        config = AutoencoderConfig(codec.shape, widths, latent, flat=not downscale)
    return {"kind": "autoencoder", "config": asdict(config)}


def _describe_vocoder(codec: Waveform, size: Size) -> dict[str, Any]:
    factors = {64: (4, 4, 4), 128: (2, 4, 4, 4), 256: (4, 4, 4, 4)}[codec.hop]
    widths = [min(4, 1 + level) * size.mlp_width // 4 for level in range(len(factors) + 1)]
    return {
        "kind": "wavegrad",
        "config": asdict(WaveGradConfig(codec.bands, factors, widths[::-1])),
    }


def batch_sizes(codec: Codec | Waveform, device: torch.device, crops: bool) -> tuple[int, int]:
    """Examples per step, and per pass."""
    on_cpu = device.type == "cpu"
    if isinstance(codec, Waveform):
        return (16, 16) if on_cpu else (128, 128)
    if len(codec.shape) == 1:
        batch = 512 if on_cpu else 2048
        return batch, max(1, min(batch, 2**24 // codec.shape[0]))
    pixels = math.prod(min(side, CROP) if crops else side for side in codec.shape[1:])
    batch = (64 if pixels <= 256 else 32 if pixels <= 1024 else 16) if on_cpu else 128
    return batch, max(1, min(batch, (2**15 if on_cpu else 2**17) // pixels))


def _examples_per_second(codec: Codec, size: Size, device: torch.device) -> float:
    network = build_network(describe_denoiser(codec, size)).to(device)
    inputs = torch.ones(batch_sizes(codec, device, False)[1], *codec.shape, device=device)
    return len(inputs) / seconds_to_train(network, inputs, inputs.new_zeros(len(inputs)))


def useful_steps(data: Dataset) -> int:
    """Past about this many steps, a model of few examples mostly learns to copy them."""
    return max(1500, 6 * len(data.examples))


def choose_size(codec: Codec | Waveform, method: str, device: torch.device, plan: Plan) -> str:
    """The largest denoiser that gets to see enough examples, by timing it on this device.

    A plan in steps consults no clock, so that its seed fixes its result.
    """
    if (seconds := plan.seconds) is None or method == "vae" or isinstance(codec, Waveform):
        return "small" if device.type == "cpu" else "medium"
    scale = 30 if len(codec.shape) == 1 else 1
    chosen, seen = "tiny", (plan.steps or math.inf) * plan.batch_size
    for name, size in SIZES.items():
        needed = scale * size.examples_needed
        if seen >= needed:  # a larger network is no faster, so else it need not be timed
            seen = min(seen, seconds * _examples_per_second(codec, size, device))
        if seen < needed:
            break
        chosen = name
    return chosen


def _schedule(codec: Codec | Waveform, recipe: str, length: int) -> Schedule:
    if recipe != "default":
        return (Schedule.linear if recipe == "ddpm" else Schedule.cosine)(length)
    if isinstance(codec, Waveform):
        return Schedule.logistic(length, 0.7, 0.6)
    if isinstance(codec, Pixels):  # larger images keep their layout up to higher noise
        return Schedule.logistic(length, 0.6 * (math.prod(codec.shape[1:]) / 1024) ** 0.25, 0.75)
    return Schedule.logistic(length, 1 if isinstance(codec, Latent) else 0.5, 0.75)


def count_classes(data: Dataset) -> dict[str, int]:
    if len(data.class_names) > MAX_CLASSES:
        raise UserError(
            f"There are over {MAX_CLASSES:,} classes. Check --labels, or pass --no-classes."
        )
    counts = [] if data.labels is None else np.bincount(data.labels).tolist()
    return dict(zip(data.class_names, counts, strict=True))


def describe_model(
    data: Dataset, codec: Codec | Waveform, choices: Mapping[str, Any]
) -> dict[str, Any]:
    """What a run stores of its model, and `Model.from_description` reads."""
    method, recipe, size = choices["method"], choices["recipe"], SIZES[choices["network"]]
    model = {
        "method": method,
        "codec": describe_codec(codec),
        "sigmas": _schedule(codec, recipe, choices["time_steps"]).sigmas.tolist(),
        "target": "flow" if method == "flow" else "epsilon" if recipe == "ddpm" else "v_prediction",
        "class_counts": {},
        "guidance": None,
    }
    if isinstance(codec, Waveform):
        return model | {"network": _describe_vocoder(codec, size)}
    if method == "vae":
        parts = {"autoencoder": _describe_autoencoder(codec, size, choices.get("downscale"))}
        return model | {
            "network": {"kind": "latent", "config": parts | {"prior": None}},
            "codec": {"kind": "latent", "config": {"outer": model["codec"]}},
        }
    counts = count_classes(data)
    captions = Captions.fit(choices["text_encoder"], data.captions) if data.captions else None
    width, learned = captions.width if captions else None, recipe == "improved"
    network = describe_denoiser(codec, size, len(counts), width, 1 + learned)
    if isinstance(codec, Latent):
        frozen = {"kind": "autoencoder", "config": asdict(codec.autoencoder.config)}
        network = {"kind": "latent", "config": {"autoencoder": frozen, "prior": network}}
    # Guidance trades variety for typical examples, which would misstate a table's law.
    guidance = _IMAGE_GUIDANCE if data.pixel_range else 1.0
    return model | {
        "network": network,
        "class_counts": counts,
        "guidance": guidance if counts or captions else None,
        "captions": captions and vars(captions),
        "sampling": {"variance": "learned" if learned else "small"},
    }


def make_plan(
    codec: Codec | Waveform,
    choices: Mapping[str, Any],
    device: torch.device,
    steps: int | None,
    seconds: float | None,
) -> Plan:
    batch, micro_batch = batch_sizes(codec, device, "downscale" in choices)
    return Plan(
        steps=steps,
        seconds=seconds,
        batch_size=batch,
        micro_batch_size=micro_batch,
        optimiser="muon",
        # Networks without normalisation need smaller steps.
        learning_rate=0.005 if choices["method"] in ("vae", "wavegrad") else 0.02,
        warmup_steps=40,
        seed=choices["seed"],
    )
