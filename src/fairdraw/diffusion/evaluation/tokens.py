"""The measures of models of tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fairdraw.diffusion.discrete.answering import Answerer
from fairdraw.diffusion.discrete.decoder import Decoder
from fairdraw.diffusion.discrete.examples import Batch
from fairdraw.diffusion.discrete.masked import choose_masks, masked_cost
from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.discrete.sampling import draw_all
from fairdraw.diffusion.discrete.writing import Template, Writer
from fairdraw.diffusion.evaluation.exhibits import texts_shown
from fairdraw.diffusion.evaluation.trial import Exhibit, Measure, Trial
from fairdraw.diffusion.objective import uniform_shares
from fairdraw.files.sequences import Corpus, Pairs
from fairdraw.files.symbols import UNKNOWN_BITS
from fairdraw.progress import Progress, Report

_MASKINGS = 8
# About a minute's work on two cores, in tokens times weights.
_WORK = 5e12
_MOST_WINDOWS, _MOST_SAMPLES, _MOST_PAIRS = 1000, 64, 5000


@dataclass(frozen=True)
class TextTrial:
    """As `Trial`, for text and pairs."""

    model: TokenModel
    count: int | None
    seed: int
    report: Report
    exhibits: list[Exhibit] = field(default_factory=list)

    def affordable(self, tokens_each: float, most: int) -> int:
        weights = sum(each.numel() for each in self.model.network.parameters())
        work = _WORK * (1 if self.model.device.type == "cpu" else 30)
        return self.count or int(np.clip(work / weights / tokens_each, 8, most))

    def rows(self, size: int, count: int) -> np.ndarray:
        return np.random.default_rng(self.seed).permutation(size)[:count]


def _bound_bits(model: TokenModel, rows: Batch, seed: int, report: Report) -> np.ndarray:
    """Of each row, from a few maskings whose sizes are spread evenly."""
    generator, (count, length), costs = torch.Generator().manual_seed(seed), rows.tokens.shape, []
    size = max(1, model.rows_at_once(length) // _MASKINGS)
    for start in range(0, count, size):
        tokens, lengths, condition = (
            each[start : start + size].repeat_interleave(_MASKINGS, 0) for each in rows
        )
        shares = [uniform_shares(_MASKINGS, generator) for _ in range(len(tokens) // _MASKINGS)]
        masked = choose_masks(lengths, length, torch.cat(shares), generator)
        tokens, lengths, condition, masked = (
            each.to(model.device) for each in (tokens, lengths, condition, masked)
        )
        context = model.network.read(lengths, condition)
        cost = masked_cost(lambda x, own=context: model.network(x, own), tokens, masked, lengths)  # type: ignore[misc]
        costs.append(cost.view(-1, _MASKINGS).mean(1).numpy(force=True))
        report(Progress("Bounding the likelihood", min(1, (start + size) / count)))
    return np.concatenate(costs) / math.log(2)


def text_bound(trial: TextTrial, data: Corpus) -> Iterator[Measure]:
    codec = trial.model.text
    tokens = codec.symbols.encode([data.text]).tokens.astype(np.int64)
    length = min(codec.length, len(tokens))
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    windows = windows[trial.rows(len(windows), trial.affordable(_MASKINGS * length, _MOST_WINDOWS))]
    bits = _bound_bits(trial.model, Batch.even(torch.from_numpy(windows)), trial.seed, trial.report)
    note = f"An upper bound on the code length, in windows of {length} tokens. Lower is better."
    whole, what = bits, ""
    if codec.symbols.lossless:
        whole = bits + UNKNOWN_BITS * (windows == 0).sum(1)
    else:
        what = " It is of the text as the tokens spell it, which may lose case and spacing."
    sizes = np.array([len(codec.symbols.decode(window.tolist(), True)) for window in windows])
    yield Measure.ratio("bits_per_character", whole, sizes, note + what)
    yield Measure.mean("bits_per_token", bits / length, "The same for each token.")


def text_samples(trial: TextTrial, decoder: Decoder) -> list[str]:
    codec = trial.model.text
    count = trial.affordable(decoder.steps * codec.length, _MOST_SAMPLES)
    writer = Writer(decoder, [Template.parse(codec, "", "_", None)])
    texts = _texts(draw_all(writer, count, trial.seed, trial.report))
    caption = f"Samples: {decoder.name}, {decoder.steps} network calls."
    trial.exhibits.append(texts_shown(caption, texts[:8], "\n\n"))
    return texts


def _texts(batches: Iterator[Any]) -> list[str]:
    return [text for batch in batches for text in batch.samples]


def real_passages(trial: TextTrial, data: Corpus, like: list[str]) -> list[str]:
    """As many as the samples, and as long."""
    length = min(len(data.text), max(1, sum(map(len, like)) // len(like)))
    starts = length * trial.rows(len(data.text) // length, len(like))
    return [data.text[start : start + length] for start in starts]


def answers(trial: TextTrial, decoder: Decoder, data: Pairs) -> Iterator[Measure]:
    """Where a source comes with several targets, the nearest one counts."""
    from rapidfuzz.distance.Levenshtein import distance

    codec, known = trial.model.text, dict[str, list[str]]()
    for source, target in zip(data.sources, data.targets, strict=True):
        known.setdefault(source, []).append(target)
    count, every = trial.affordable(decoder.steps * codec.length, _MOST_PAIRS), list(known)
    sources = [every[row] for row in trial.rows(len(every), count)]
    fits = codec.encode_sources(sources).lengths <= trial.model.network.config.source_length
    taken = [source for source, short in zip(sources, fits, strict=True) if short]
    drawn = (
        draw_all(Answerer(decoder, taken, None), len(taken), trial.seed, trial.report)
        if taken
        else iter(())
    )
    made = dict(zip(taken, _texts(drawn), strict=True))
    spaced = any(" " in target for target in data.targets[:1000])
    units: Any = str.split if spaced else list
    pairs = [
        min((distance(units(made.get(source, "")), units(x)), len(units(x))) for x in known[source])
        for source in sources
    ]
    edits, sizes = np.array(pairs).T
    note = f"Targets that are exactly right, in {decoder.steps} passes."
    if not fits.all():
        note += f" {(~fits).sum():,} sources are too long for the model, and count as wrong."
    yield Measure.share("exact_match", edits == 0, note)
    what = "words" if spaced else "characters"
    yield Measure.ratio(
        "error_rate", edits, sizes, f"Edits to the right target, for each of its {what}."
    )
    lines = [f"{x}  →  {made.get(x, '')}  (right: {known[x][0]})" for x in sources[:30]]
    trial.exhibits.append(texts_shown("Sources, with the model's targets.", lines, "\n"))


def image_bound(trial: Trial[TokenModel]) -> Iterator[Measure]:
    model = trial.model
    data = trial.data.part(trial.rows(trial.affordable(_MASKINGS)))
    tokens, classes = model.images.encode(data.values()), model.conditions_of(data)
    rows = Batch.even(tokens, None if classes is None else torch.from_numpy(classes))
    bits = _bound_bits(model, rows, trial.seed, trial.report) / model.images.length
    yield Measure.mean(
        "bits_per_token", bits, "An upper bound on the code length of an image's tokens."
    )
    used = np.isin(np.arange(model.images.quantiser.size), tokens.numpy()).mean()
    note = f"The share of the {model.images.quantiser.size:,} codes that these images use."
    yield Measure(used, 0, used, used, "codes_used", len(tokens), note)
