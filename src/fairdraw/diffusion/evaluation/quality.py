"""How a model's samples compare with real data, and whether they are copies."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fairdraw.diffusion.conditioning import Request
from fairdraw.diffusion.discrete.decoder import Decoder
from fairdraw.diffusion.discrete.painting import Painter
from fairdraw.diffusion.discrete.sampling import draw_all
from fairdraw.diffusion.evaluation.exhibits import values_picture
from fairdraw.diffusion.evaluation.trial import FEWEST, Measure, Trial
from fairdraw.diffusion.samplers import Sampler
from fairdraw.diffusion.sampling import sample_batches
from fairdraw.files.datasets import Dataset
from fairdraw.files.scratch import CHUNK_VALUES
from fairdraw.progress import silent
from fairdraw.stats import kernel_distance
from fairdraw.stats.neighbours import nearest, precision_and_recall

Features = Callable[[np.ndarray], np.ndarray]

# A copy is nearer to one training example than this share of its distance to the tenth nearest.
_NEIGHBOURS, _COPY_RATIO = 10, 1 / 3
_SHOWN, _SHOWN_NEIGHBOURS = 12, 3


def draw(trial: Trial[Any], sampler: Sampler | Decoder) -> np.ndarray:
    """For the conditions of the data, if it has any."""
    calls = sampler.steps * (1 if sampler.guidance == 1 else 2)
    count, asked, parts = max(FEWEST, trial.affordable(calls)), None, []
    if trial.data.labels is not None or trial.data.captions:
        asked = Request.of(trial.model.conditions_of(trial.data.part(trial.rows(count))))
    batches: Iterator[Any]
    if isinstance(sampler, Decoder):
        size = (painter := Painter(sampler, asked)).size
        batches = (each.samples for each in draw_all(painter, count, trial.seed, silent))
    else:
        size, batches = (
            trial.model.batch_size,
            sample_batches(sampler, count, trial.seed, asked=asked),
        )
    for _, batch in zip(trial.batches("Sampling", count, size), batches, strict=False):
        parts.append(batch.values)
    values, names = np.concatenate(parts), trial.model.codec.columns
    caption = f"Samples: {sampler.name}, {sampler.steps} network calls."
    trial.exhibits.append(values_picture(caption, values, names))
    trial.exhibits.append(values_picture("Real data.", trial.data.values(trial.rows(count)), names))
    return values


def closeness(
    trial: Trial[Any], samples: np.ndarray, features: Features, name: str
) -> Iterator[Measure]:
    ours, real = features(samples), features(trial.data.values(trial.rows(len(samples))))
    notes = {
        "kid": f"The kernel distance from real data, on {name}. 0 is a perfect match.",
        "precision": "The share of samples that lie among real data. Higher is more faithful.",
        "recall": "The share of real data that lies among samples. Higher is more varied.",
    }
    found = kernel_distance(ours, real), *precision_and_recall(ours, real)
    for (measure, note), estimate in zip(notes.items(), found, strict=True):
        yield Measure(**vars(estimate), measure=measure, examples=len(samples), note=note)


def copying(
    trial: Trial[Any], samples: np.ndarray, training: Dataset, scaled: Features
) -> Iterator[Measure]:
    """Real data gets the same test, since near-duplicates also come by chance."""
    real, size = trial.data.values(trial.rows(len(samples))), len(training.examples)
    queries = np.concatenate([samples, real])
    step = max(1, CHUNK_VALUES // max(samples[0].size, len(queries)))
    blocks = (scaled(training.values(x)) for x in trial.batches("Finding neighbours", size, step))
    gaps, places = nearest(scaled(queries), blocks, _NEIGHBOURS + 1)
    # Training examples that serve as the real data must not find themselves.
    own = gaps[len(samples) :, 1:] if training is trial.data else gaps[len(samples) :, :-1]
    ours, theirs = (x[:, 0] / x[:, -1].clip(min=1e-12) for x in (gaps[: len(samples), :-1], own))
    notes = {
        "copied_share": "Samples far nearer to one training example than to the tenth nearest.",
        "copied_share_of_real": "The same for real data: what chance and duplicates give.",
    }
    for (measure, note), ratios in zip(notes.items(), (ours, theirs), strict=True):
        yield Measure.share(measure, ratios < _COPY_RATIO, note)
    if trial.model.makes_images:
        worst = ours.argsort()[:_SHOWN]
        rows = [samples[worst], *map(training.values, places[worst, :_SHOWN_NEIGHBOURS].T)]
        caption = "The samples likeliest to be copies, above their nearest training examples."
        trial.exhibits.append(values_picture(caption, np.concatenate(rows), (), len(worst)))
