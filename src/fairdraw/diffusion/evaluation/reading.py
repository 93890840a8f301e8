"""The data that a model is measured on, and the data that it was trained on."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.evaluation.trial import Trial
from fairdraw.diffusion.loading import AnyModel, Source
from fairdraw.diffusion.planning import read_data
from fairdraw.errors import UserError
from fairdraw.files.datasets import Dataset, read_dataset
from fairdraw.files.sequences import Corpus, Pairs

log = logging.getLogger(__name__)

Data = Source | np.ndarray | Dataset | Corpus | Pairs


def read_examples(model: AnyModel, source: Data, labels: str | None, conditions: bool) -> Dataset:
    if isinstance(source, Corpus | Pairs):
        raise UserError(f"{model.name} is not a model of text. Give data like its own.")
    if not isinstance(source, Dataset):
        stored = model.origin.get("reading", {})
        options: dict[str, Any] = {"columns": stored.get("columns") or (), "labels": labels}
        if model.makes_images:
            options["size"] = tuple(model.codec.data_shape[1:])
        elif stored.get("labels") and not Path(stored["labels"]).suffix:
            options["labels"] = labels or stored["labels"]  # a column, and not a file
        has_classes = conditions and bool(model.class_counts)
        has_captions = conditions and bool(model.captions)
        source = read_dataset(source, use_classes=has_classes, use_captions=has_captions, **options)
    if not conditions:
        source = replace(source, labels=None, class_names=(), captions=())
    elif model.class_counts and model.guidance is None and source.labels is None:
        raise UserError(f"{model.name} needs each example's class. Give --labels.")
    return model.conformed(source, "The data")


def read_text(model: TokenModel, source: Data) -> Any:
    found = read_data(source, {"kind": model.kind, "columns": model.origin["reading"]["columns"]})
    if not isinstance(found, Corpus if model.kind == "text" else Pairs):
        raise UserError(f"{model.name} is a model of {model.kind}. Give data like its own.")
    return found


def own_data(model: AnyModel) -> Any:
    """What the run was trained on, if that is still where it was."""
    if path := model.origin.get("data", {}).get("path"):
        with suppress(UserError):
            stored = read_data(path, model.origin["reading"])
            if stored.fingerprint() == model.origin["data"]["fingerprint"]:
                return stored
    return None


def training_data(trial: Trial[Any], given: Data | None) -> Dataset:
    model, found = trial.model, None
    if given is not None:
        found = read_examples(model, given, None, conditions=False)
    elif stored := own_data(model):
        found = model.conformed(stored, "The training data")
    if found is None:
        log.warning("Checking for copies of DATA. If it is not the training data, give --training.")
    elif found.fingerprint(conditions=False) == trial.data.fingerprint(conditions=False):
        log.warning("This is the training data, so the other figures flatter the model.")
        return trial.data
    return found or trial.data
