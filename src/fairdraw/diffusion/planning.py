"""From the options of `train` and its data to the description of a run."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion import adapting, recipes
from fairdraw.diffusion.codecs import Latent
from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.diffusion.discrete.model import MAX_LENGTH, TOKEN_METHODS
from fairdraw.diffusion.model import METHODS, Model
from fairdraw.diffusion.randomness import MAX_SEED
from fairdraw.errors import UserError, refuse_options, require_between, require_choice
from fairdraw.files.adapters import MAX_RANK
from fairdraw.files.datasets import Dataset, read_dataset
from fairdraw.files.sequences import Corpus, Pairs, read_corpus, read_pairs
from fairdraw.files.symbols import check_vocabulary
from fairdraw.nets.features import MINILM

log = logging.getLogger(__name__)

DEFAULT_MINUTES = 10
_DEFAULTS = {"recipe": "default", "time_steps": 1000, "seed": 0, "text_encoder": MINILM}
_FIXED_BY_INIT = (
    "recipe",
    "network",
    "time_steps",
    "vae",
    "downscale",
    "text_encoder",
    "vocabulary",
)

# A run's description, its data, and the state to start from.
Prepared = tuple[dict[str, Any], Dataset | Corpus | Pairs, dict[str, np.ndarray]]


def check_options(
    choices: Mapping[str, Any], minutes: float | None, steps: int | None, resume: bool
) -> None:
    if minutes is not None and steps is not None:
        raise UserError("--minutes and --steps both set the run's length. Give one of them.")
    require_between("--minutes", minutes, 0.001, 1_000_000)
    require_between("--steps", steps, 1, 1_000_000_000)
    require_choice("--method", method := choices.get("method"), METHODS + TOKEN_METHODS)
    check_vocabulary(choices.get("vocabulary"))
    require_between("--length", choices.get("length"), 2, MAX_LENGTH)
    require_choice("--recipe", choices.get("recipe"), recipes.RECIPES)
    require_choice("--network", choices.get("network"), recipes.SIZES)
    require_between("--rank", choices.get("rank"), 1, MAX_RANK)
    require_between("--time-steps", choices.get("time_steps"), 50, 10_000)
    require_between("--batch-size", choices.get("batch_size"), 1, 1_000_000)
    require_between("--learning-rate", choices.get("learning_rate"), 1e-9, 10)
    require_between("--seed", choices.get("seed"), 0, MAX_SEED)
    if choices.get("downscale", 2) not in (2, 4, 8, 16):
        raise UserError(f"--downscale is 2, 4, 8 or 16, not {choices['downscale']}.")
    if resume:
        return
    if "rank" in choices and "init" not in choices:
        raise UserError("--rank adapts a trained model. Name one with --init.")
    if "init" in choices:
        refuse_options(choices, _FIXED_BY_INIT, "--init sets the model's form")
    if "downscale" in choices and method not in ("vae", "maskgit"):
        raise UserError("--downscale shapes an autoencoder's codes. Add --method vae or maskgit.")
    if "vae" in choices and method in ("vae", "wavegrad"):
        raise UserError("--vae gives diffusion or a flow its latent space. Choose one of those.")


def read_data(data: Any, reading: Mapping[str, Any]) -> Any:
    """A `Dataset`, or by the `kind` of the reading a `Corpus` or `Pairs`."""
    if isinstance(data, Dataset | Corpus | Pairs):
        return data
    if "kind" not in reading:
        return read_dataset(data, **reading)
    if not isinstance(data, str | os.PathLike):
        raise UserError(f"A model of {reading['kind']} takes a path, a Corpus or Pairs.")
    read = read_corpus if reading["kind"] == "text" else read_pairs
    return read(Path(data).expanduser(), reading["columns"])


def announce(description: Mapping[str, Any], model: Conditioned, examples: str) -> None:
    minutes, steps, chosen = (
        description["minutes"],
        description["plan"]["steps"],
        description["choices"],
    )
    what = chosen.get("init") or f"the {chosen['network']} {model.method} network"
    lengths = [minutes and f"{minutes:g} min", steps and f"{steps:,} steps"]
    log.info(
        "Training %s (%s parameters) on %s%s, for %s on %s.",
        f"an adapter of {what}" if "rank" in chosen else what,
        f"{sum(each.numel() for each in model.network.parameters() if each.requires_grad):,}",
        examples,
        f" in {len(model.class_counts):,} classes" if model.class_counts else "",
        " or at most ".join(filter(None, lengths)),
        model.device,
    )


def reading_options(
    given: Mapping[str, Any],
    asked: Mapping[str, Any],
    base: Conditioned | None,
    device: torch.device,
) -> dict[str, Any]:
    """`base` is the model that --init or --vae names."""
    side = (64 if device.type == "cpu" else 128) * max(1, given.get("downscale", 2) // 2)
    reading = {"use_captions": True, **asked, "longest_side": side}
    if given.get("method") == "vae":
        reading |= {"use_classes": False, "use_captions": False}
    return adapting.reading_for(base, reading, "init" in given) if base else reading


def loop_seconds(minutes: float | None, method: str) -> float | None:
    """A time budget less what the last save and the calibration need."""
    if method in TOKEN_METHODS:
        return minutes and 60 * minutes - min(3, 20 * minutes)
    return minutes and 60 * minutes - min(max(3 * minutes, 7), 20 * minutes)


def new_length(
    description: Mapping[str, Any],
    state: Mapping[str, np.ndarray],
    minutes: float | None,
    steps: int | None,
) -> dict[str, Any]:
    done, spent = len(state["losses"]), float(state["seconds"]) / 60
    if (steps and steps < done) or (minutes and description["minutes"] != minutes < spent):
        raise UserError(
            f"The run has done {done:,} steps in {spent:.1f} minutes. With --resume, "
            "--steps or --minutes is the new total: give more than that."
        )
    plan = description["plan"] | {
        "steps": steps,
        "seconds": loop_seconds(minutes, description["method"]),
    }
    return {"plan": plan, "minutes": minutes}


def _method(data: Dataset, given: Mapping[str, Any], init: Model | None) -> str:
    usual = init.method if init else "wavegrad" if data.rate else "diffusion"
    method = given.get("method", usual)
    if init and method != usual:
        raise UserError(f"{init.name} is a {usual} model. Leave out --method.")
    if (method == "wavegrad") != bool(data.rate) or (data.rate and "vae" in given):
        raise UserError("Audio files train a vocoder, --method wavegrad, and nothing else does.")
    if method != "diffusion" and given.get("recipe", "default") != "default":
        raise UserError("--recipe belongs to --method diffusion. Leave it out.")
    if method in ("vae", "wavegrad") and "rank" in given:
        raise UserError("--rank adapts diffusion models and flows. Leave it out.")
    return method


def describe_run(
    data: Dataset,
    base: Model | None,
    device: torch.device,
    given: Mapping[str, Any],
    minutes: float | None,
    steps: int | None,
) -> dict[str, Any]:
    if not (minutes or steps):
        minutes, steps = DEFAULT_MINUTES, recipes.useful_steps(data)
    init, vae = (base if name in given else None for name in ("init", "vae"))
    choices: dict[str, Any] = _DEFAULTS | dict(given) | {"method": _method(data, given, init)}
    latent, shaped = None, data
    if vae:
        if vae.method != "vae" or not isinstance(vae.codec, Latent):
            raise UserError(f"{vae.name} is no VAE. Train one with --method vae --downscale 4.")
        latent, shaped = vae.codec, vae.conformed(data, "The data")
    codec = init.form if init else recipes.choose_codec(shaped, latent, given.get("downscale"))
    plan = recipes.make_plan(
        codec, choices, device, steps, loop_seconds(minutes, choices["method"])
    )
    tuned = {name: given[name] for name in ("batch_size", "learning_rate") if name in given}
    plan = replace(adapting.adjust_plan(plan, given.get("rank")) if init else plan, **tuned)
    if init:
        model = adapting.describe_model(init, data)
    else:
        if "network" not in given:
            choices["network"] = recipes.choose_size(codec, choices["method"], device, plan)
        model = recipes.describe_model(data, codec, choices)
    return {
        **model,
        "plan": asdict(plan),
        "minutes": minutes,
        "choices": choices | {"batch_size": plan.batch_size, "learning_rate": plan.learning_rate},
        "data": {"shape": data.examples.shape, "fingerprint": data.fingerprint()},
    }
