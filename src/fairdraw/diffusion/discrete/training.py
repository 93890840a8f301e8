"""What `train` does for models of tokens."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion import adapting
from fairdraw.diffusion.discrete.examples import TokenData
from fairdraw.diffusion.discrete.model import TOKEN_METHODS, TokenModel
from fairdraw.diffusion.discrete.objectives import Tokenizing, objective_for
from fairdraw.diffusion.discrete.planning import WINDOW, describe_run
from fairdraw.diffusion.discrete.pretrained import load_masked_model
from fairdraw.diffusion.loading import load_model
from fairdraw.diffusion.planning import Prepared, announce, read_data, reading_options
from fairdraw.diffusion.sampling import sample
from fairdraw.errors import UserError, refuse_options
from fairdraw.files.datasets import Dataset
from fairdraw.files.sequences import Corpus, Pairs, kind_of
from fairdraw.progress import Progress, Report
from fairdraw.training.loop import Trainer
from fairdraw.training.plan import Plan
from fairdraw.training.run import Run, part_of
from fairdraw.training.supervise import supervise

log = logging.getLogger(__name__)

_METHODS_FOR = {
    "text": ("masked", "embedding"),
    "pairs": ("mask-predict", "embedding"),
    "images": ("maskgit",),
}
_CONTINUOUS_ONLY = ("rank", "recipe", "vae", "text_encoder", "time_steps", "rate", "captions")
_PREVIEW_COUNT, _PREVIEW_STEPS = 4, 32


def token_kind(data: Any, choices: Mapping[str, Any], reading: Mapping[str, Any]) -> str | None:
    """How to read the data: as "text", "pairs" or "images"; None for the continuous family."""
    method = choices.get("method") or ("init" in choices and Run(Path(choices["init"])).method())
    if isinstance(data, Corpus | Pairs):
        return "text" if isinstance(data, Corpus) else "pairs"
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    columns = reading.get("columns", ())
    if method not in TOKEN_METHODS:
        # A table may have numbers beside its text, and any of these options asks for those.
        asks_numbers = method or columns or reading.get("labels")
        is_prose = path and (path.is_dir() or path.suffix.lower() in (".txt", ".md"))
        return kind_of(path) if path and (is_prose or not asks_numbers) else None
    if method == "maskgit" or not path:
        return "images"
    if columns:
        return "pairs" if len(columns) > 1 or method == "mask-predict" else "text"
    return kind_of(path) or ("pairs" if method == "mask-predict" else "text")


def _initial(choices: Mapping[str, Any], kind: str, device: torch.device) -> TokenModel | None:
    if "init" not in choices:
        return None
    if kind == "text" and not Run(Path(choices["init"])).exists():
        return load_masked_model(choices["init"], choices.get("length", WINDOW))
    refuse_options(choices, ["length"], "--init sets the model's form")
    model = load_model(choices["init"], device=str(device))
    if not isinstance(model, TokenModel) or model.kind != kind:
        raise UserError(f"{model.name} is not a model of {kind}. Check --init.")
    return model


def begin(
    kind: str,
    data: Any,
    given: Mapping[str, Any],
    reading: Mapping[str, Any],
    device: torch.device,
    minutes: float | None,
    steps: int | None,
) -> Prepared:
    methods = _METHODS_FOR[kind]
    if given.get("method", methods[0]) not in methods:
        raise UserError(f"For {kind}, --method is {' or '.join(methods)}, not {given['method']}.")
    asked = {name.removeprefix("use_"): x for name, x in {**given, **reading}.items()}
    unused = ("vocabulary", "length") if kind == "images" else ("downscale", "size", "labels")
    refuse_options(asked, _CONTINUOUS_ONLY + unused, f"This trains a model of tokens on {kind}")
    init = _initial(given, kind, device)
    if init and given.get("method", init.method) != init.method:
        raise UserError(f"{init.name} is a {init.method} model. Leave out --method.")
    choices = {"method": init.method if init else methods[0], **given}
    if kind == "images":
        reading = reading_options(choices, reading, init, device) | {"use_captions": False}
    else:
        reading = {"kind": kind, "columns": reading.get("columns", [])}
    dataset = read_data(data, reading)
    if isinstance(dataset, Dataset) and dataset.pixel_range is None:
        raise UserError(f"--method {choices['method']} cannot train on vectors or sound.")
    description = describe_run(dataset, init, device, choices, minutes, steps)
    weights = adapting.frozen_weights(init.network) if init else {}
    return description | {"reading": reading}, dataset, adapting.as_constants(weights)


def fit(
    run: Run, prepared: Prepared, resume: bool, device: torch.device, report: Report
) -> Trainer:
    """Train an image tokenizer, if that is still to do, and then the model."""
    description, data, state = prepared
    plan = Plan(**description["plan"])
    torch.default_generator.manual_seed(plan.seed)
    model = TokenModel.from_description(description)
    adapting.load_constants(model.network.to(device), state)
    announce(description, model, _summary(model, data))
    started = time.monotonic()
    if "tokenizer_plan" in description:
        assert isinstance(data, Dataset)
        started -= float(state.get("seconds", 0))
        _fit_tokenizer(run, model, description, data, state if resume else None, report)
        description, resume = {k: x for k, x in description.items() if k != "tokenizer_plan"}, False
    trainer = Trainer(model.network, objective_for(model, data), plan)
    trainer.seconds = min(time.monotonic() - started, (plan.seconds or np.inf) / 2)
    if resume:
        trainer.restore(state)
    trainer.constants = adapting.frozen_weights(model.network)
    state.clear()

    def preview(path: Path) -> None:
        averaged = TokenModel.from_run(description, trainer.state())
        averaged.network.to(device)
        _preview(averaged, data, path)

    supervise(trainer, run, description, report, preview)
    return trainer


def _fit_tokenizer(
    run: Run,
    model: TokenModel,
    description: Mapping[str, Any],
    data: Dataset,
    state: Mapping[str, np.ndarray] | None,
    report: Report,
) -> None:
    network, plan = model.images.quantiser, Plan(**description["tokenizer_plan"])
    trainer = Trainer(network.requires_grad_(), Tokenizing(model.images.outer, data), plan)
    if state:
        trainer.restore(state)
    supervise(trainer, run, description, lambda x: report(Progress("Tokenizer", x.done, x.note)))
    average = part_of(trainer.state(), "average")
    network.eval().requires_grad_(False).zero_grad()
    network.load_state_dict({name: torch.tensor(x) for name, x in average.items()})


def _summary(model: TokenModel, data: TokenData) -> str:
    if isinstance(data, Dataset):
        return f"{len(data.examples):,} images of {model.images.length} tokens"
    kinds = f"{len(model.text.symbols):,} {type(model.text.symbols).__name__.lower()}"
    size = (
        f"{len(data.text):,} characters"
        if isinstance(data, Corpus)
        else f"{len(data.sources):,} pairs"
    )
    return f"{size}, with a vocabulary of {kinds}"


def _preview(model: TokenModel, data: TokenData, path: Path) -> None:
    options: dict[str, Any] = {}
    if isinstance(data, Corpus):
        path, options = path.with_suffix(".txt"), {"count": _PREVIEW_COUNT, "steps": _PREVIEW_STEPS}
    elif isinstance(data, Pairs):
        rows = data.sources[:: 1 + len(data.sources) // 16]
        short = [x for x in rows if len(x) <= model.network.config.source_length]
        path, options = path.with_suffix(".csv"), {"prompts": short or [rows[0][:1]]}
    sample(model, path, seed=0, force=True, **options)
