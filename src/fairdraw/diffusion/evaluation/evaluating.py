"""`evaluate`: the measures that suit a model, and their report."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn.functional import adaptive_avg_pool2d

from fairdraw.diffusion.calibration import affordable_calls
from fairdraw.diffusion.codecs import Latent
from fairdraw.diffusion.discrete.decoder import Decoder
from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.evaluation import bits, prose, quality, speech, tokens
from fairdraw.diffusion.evaluation.exhibits import write_report
from fairdraw.diffusion.evaluation.reading import (
    Data,
    own_data,
    read_examples,
    read_text,
    training_data,
)
from fairdraw.diffusion.evaluation.trial import FEWEST, Exhibit, Measure, Trial
from fairdraw.diffusion.loading import AnyModel, Source, opened
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.randomness import MAX_SEED
from fairdraw.diffusion.samplers import choose_sampler
from fairdraw.diffusion.vocoding import DEFAULT_STEPS
from fairdraw.errors import UserError, require_between, require_choice
from fairdraw.files.pages import check_page
from fairdraw.files.sequences import Pairs
from fairdraw.nets.features import DINOV2, ImageFeatures
from fairdraw.progress import Report, silent

log = logging.getLogger(__name__)


MEASURES = ("bound", "ode", "quality", "copying")
MAX_COUNT = 10_000
# Larger images are shrunk to this before their pixels are compared.
_PLAIN_SIDE = 64
# Network calls times tokens that a measure of MaskGIT may spend.
_TOKEN_CALLS = 1e6


@dataclass(frozen=True)
class Evaluation:
    measures: dict[str, Measure]
    report: Path | None


def evaluate(
    model: AnyModel | Source,
    data: Data,
    out: Source | None = None,
    *,
    measures: Sequence[str] | None = None,
    count: int | None = None,
    training: Data | None = None,
    labels: str | None = None,
    features: str = DINOV2,
    sampler: str = "auto",
    steps: int | None = None,
    guidance: float | None = None,
    seed: int = 0,
    force: bool = False,
    each: Callable[[Measure], object] = lambda measure: None,
    report: Report = silent,
) -> Evaluation:
    """Measure a model on real data, which it should not have been trained on.

    Args:
        out: An .html file for the report.
        measures: Some of "bound", "ode", "quality" and "copying". By default all that apply.
        count: Examples for each measure. By default, what about a minute or two pay for.
        training: The training data, for the copying check. By default that of the run, if it is
            still where it was; or else `data`.
        labels: As for `train`. By default, the run's column of classes.
        features: A DINOv2 model for the quality of images, or "pixels", which downloads nothing.
        sampler, steps, guidance: As for `sample`.
        each: Called with every measure as it is found.
    """
    asked = [name.strip().lower() for names in measures or () for name in names.split(",")]
    for name in asked:
        require_choice("--measure", name, MEASURES)
    require_between("--count", count, FEWEST, MAX_COUNT)
    require_between("--seed", seed, 0, MAX_SEED)
    if path := None if out is None else Path(out).expanduser():
        check_page(path, force)
    model, exhibits = opened(model), list[Exhibit]()
    drawing: dict[str, Any] = {"name": sampler, "steps": steps, "guidance": guidance}
    if isinstance(model, TokenModel) and not model.makes_images:
        on_text = tokens.TextTrial(model, count, seed, report, exhibits)
        results = _measure_text(on_text, _applicable(model, asked), data, training, drawing)
    elif isinstance(model, Model) and model.waveform:
        if asked or not isinstance(data, str | os.PathLike):
            raise UserError("A vocoder is measured on audio files, by its spectral distance alone.")
        require_between("--steps", steps, 2, 1000)
        options = count, steps or DEFAULT_STEPS, seed, exhibits, report
        results = speech.spectral_distances(model, Path(data).expanduser(), *options)
    else:
        real = read_examples(model, data, labels, conditions=True)
        calls = (
            affordable_calls(model)
            if isinstance(model, Model)
            else _TOKEN_CALLS / model.codec.length
        )
        trial = Trial(model, real, count, calls, seed, report, exhibits)
        results = _measure(
            trial, _applicable(model, asked, len(real.examples)), training, features, drawing
        )
    found: dict[str, Measure] = {}
    for measure in results:
        each(found.setdefault(measure.measure, measure))
    if path:
        title = f"{model.name} on {data if isinstance(data, str | os.PathLike) else 'given data'}"
        write_report(path, title, list(found.values()), exhibits)
    return Evaluation(found, path)


def _applicable(model: AnyModel, asked: Sequence[str], examples: int = FEWEST) -> list[str]:
    lacking = {}
    if isinstance(model, TokenModel):
        lacking["ode"] = "it is a model of tokens"
        if model.method == "embedding":
            lacking["bound"] = "it diffuses embeddings, and not the data"
        if model.kind == "pairs":
            lacking |= dict.fromkeys(("bound", "copying"), "it answers sources")
    elif isinstance(model.codec, Latent):
        lacking["ode"] = "it has an autoencoder"
        if model.method != "vae":
            lacking["bound"] = "it diffuses codes, and not the data"
    if examples < FEWEST:
        lacking |= dict.fromkeys(("quality", "copying"), f"there are under {FEWEST} examples")
    for name in lacking.keys() & asked:
        raise UserError(f"The measure {name} does not apply to {model.name}, as {lacking[name]}.")
    return [name for name in asked or MEASURES if name not in lacking]


def _measure_text(
    trial: tokens.TextTrial,
    names: Sequence[str],
    source: Data,
    training: Data | None,
    drawing: dict[str, Any],
) -> Iterator[Measure]:
    model = trial.model
    decoder, data = Decoder.choose(model, **drawing), read_text(model, source)
    if data.fingerprint() == model.origin["data"]["fingerprint"]:
        log.warning("This is the training data, so the figures flatter the model.")
    if isinstance(data, Pairs):
        yield from tokens.answers(trial, decoder, data)
        return
    if "bound" in names:
        yield from tokens.text_bound(trial, data)
    if {"quality", "copying"} & set(names):
        known = own_data(model) if training is None else read_text(model, training)
        if known is None:
            log.warning("Comparing with DATA. If it is not the training text, give --training.")
        samples = tokens.text_samples(trial, decoder)
        compared = samples, tokens.real_passages(trial, data, samples), (known or data).text
        if "quality" in names:
            yield from prose.wording(*compared)
        if "copying" in names:
            yield from prose.copying(*compared)


def _measure(
    trial: Trial[Any],
    names: Sequence[str],
    training: Data | None,
    features: str,
    drawing: dict[str, Any],
) -> Iterator[Measure]:
    model = trial.model
    outer, of_tokens = getattr(model.codec, "outer", model.codec), isinstance(model, TokenModel)

    def plain(values: np.ndarray) -> np.ndarray:
        tensors = outer.encode(values)
        if model.makes_images:
            height, width = (min(side, _PLAIN_SIDE) for side in outer.shape[1:])
            tensors = adaptive_avg_pool2d(tensors, (height, width))
        return tensors.flatten(1).numpy()

    # Whatever can be refused is refused before the long work.
    choose = Decoder.choose if of_tokens else choose_sampler
    sampler = choose(model, **drawing) if {"quality", "copying"} & set(names) else None
    known = training_data(trial, training) if "copying" in names else None
    describe: quality.Features = plain
    described = "pixels" if model.makes_images else "standardised values"
    if "quality" in names and model.makes_images and features != "pixels":
        side = 112 if max(outer.data_shape) <= 64 else 224
        describe, described = ImageFeatures(features, side, str(model.device)), features

    if "bound" in names:
        bounds = {"vae": bits.vae_bounds, "maskgit": tokens.image_bound}
        yield from bounds.get(model.method, bits.variational_bound)(trial)  # type: ignore[operator]
    if "ode" in names:
        yield from bits.ode_likelihood(trial)
    if outer is not model.codec:
        yield from bits.reconstruction(trial)
    if sampler:
        samples = quality.draw(trial, sampler)
        if "quality" in names:
            yield from quality.closeness(trial, samples, describe, described)
        if known:
            yield from quality.copying(trial, samples, known, plain)
