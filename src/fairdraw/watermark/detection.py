"""`detect`: from texts to verdicts."""

import math
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fairdraw.errors import UserError
from fairdraw.files.scratch import scratch_file
from fairdraw.files.texts import Text, require_short
from fairdraw.files.tokenizer import Messages
from fairdraw.watermark.evidence import Scored, score_tokens
from fairdraw.watermark.keys import Key, Source, as_key
from fairdraw.watermark.ratio import Predictor, RatioTest
from fairdraw.watermark.weighted import SEARCH_FROM, Finding, weighted_test

MARKED, NO_EVIDENCE, TOO_SHORT = "marked", "no evidence", "too short to tell"
DEFAULT_LEVEL = 0.01
# With fewer scored tokens, even marked text is often missed.
FEWEST_TOKENS = 25
_CHUNK_CHARACTERS = 200_000


@dataclass(frozen=True)
class Detection:
    """What one text shows. "no evidence" says nothing about who or what wrote it.

    Attributes:
        p_value: For a text that owes nothing to the key, the chance of one so small is no greater.
        verdict: "marked", "no evidence" or "too short to tell".
        scored_tokens: Of the text's `tokens`, those whose context is whole and new.
        passage: In a long marked text, the first and the end character of the likeliest stretch.
        adjusted_p_value: What the verdict goes by, if false discoveries are controlled.
        evidence: For each token, above 0 if it favours a mark, and NaN if it is not scored.
    """

    name: str
    p_value: float
    verdict: str
    test: str
    tokens: int
    scored_tokens: int
    mean_score: float | None
    passage: tuple[int, int] | None
    adjusted_p_value: float | None
    text: str = field(repr=False)
    evidence: NDArray[np.float32] = field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("text", "evidence")
        }


def require_level(level: float) -> None:
    if not 0 < level <= 0.5:
        raise UserError(f"--level is the rate of false positives, such as 0.01, not {level}.")


def _verdict(p_value: float, scored_tokens: int, level: float) -> str:
    if p_value <= level:
        return MARKED
    return TOO_SHORT if scored_tokens < FEWEST_TOKENS else NO_EVIDENCE


def score_texts(key: Key, texts: Iterable[str | Text]) -> Iterator[tuple[Text, Scored]]:
    """Texts are tokenised and scored many at a time, and never all at once."""
    if isinstance(texts, str):
        raise UserError("Give a list of texts, not one text.")

    def score(chunk: list[Text]) -> Iterator[tuple[Text, Scored]]:
        tokens = key.vocabulary.encode_plain([each.text for each in chunk])
        return zip(chunk, score_tokens(key.scores, tokens), strict=True)

    chunk, size = [], 0
    for index, each in enumerate(texts):
        chunk.append(text := each if isinstance(each, Text) else Text(str(index), each))
        require_short(text.name, len(text.text))
        if (size := size + len(text.text) + 100) > _CHUNK_CHARACTERS:
            yield from score(chunk)
            chunk, size = [], 0
    if chunk:
        yield from score(chunk)


def require_usable(key: Key, model: Predictor) -> None:
    key.require_own("The model-aware test")
    key.require_for(model.name, model.tokenizer)


def ratio_test(key: Key, text: Text, tokens: list[int], model: Predictor) -> RatioTest:
    try:
        prompt = model.encode_prompt(text.prompt)
    except UserError as error:
        raise UserError(f"{text.name}: {error}") from error
    return RatioTest(
        prompt, tokens, model.laws(prompt, tokens), key.scores.layers, key.scores.width
    )


def _examine(
    key: Key, text: Text, scored: Scored, level: float, model: Predictor | None
) -> Detection:
    if model:
        finding = ratio_test(key, text, scored.tokens.tolist(), model).finding(key.scores)
    else:
        finding = weighted_test(scored)
    verdict = _verdict(finding.p_value, len(finding.places), level)
    evidence = np.full(len(scored.tokens), np.nan, np.float32)
    evidence[finding.places] = finding.evidence
    return Detection(
        name=text.name,
        p_value=finding.p_value,
        verdict=verdict,
        test="model-aware" if model else "text-only",
        tokens=len(scored.tokens),
        scored_tokens=len(finding.places),
        mean_score=scored.ones / scored.coins if scored.coins else None,
        passage=_passage(key, text.text, finding) if verdict == MARKED else None,
        adjusted_p_value=None,
        text=text.text,
        evidence=evidence,
    )


def _passage(key: Key, text: str, finding: Finding) -> tuple[int, int] | None:
    places = finding.places[finding.passage]
    if len(finding.places) < SEARCH_FROM or not len(places):
        return None
    spans = key.vocabulary.spans(text)
    return int(spans[places[0] - key.scores.width, 0]), int(spans[places[-1], 1])


def adjust_for_many(p_values: ArrayLike) -> NDArray[np.float64]:
    """Benjamini and Yekutieli's adjustment, which holds however texts share their wording."""
    values = np.asarray(p_values, float)
    order, ranks = np.argsort(values), np.arange(1, len(values) + 1)
    scaled = values[order] * len(values) * math.fsum(1 / ranks) / ranks
    adjusted = np.empty_like(values)
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return np.minimum(adjusted, 1)


def _control_discoveries(results: Iterable[Detection], level: float) -> Iterator[Detection]:
    # No verdict is known before the last p-value is, so results wait in a file of our own.
    with scratch_file() as file:
        p_values = []
        for result in results:
            pickle.dump(result, file)
            p_values.append(result.p_value)
        file.seek(0)
        for adjusted in map(float, adjust_for_many(p_values)):
            result = pickle.load(file)
            verdict = _verdict(adjusted, result.scored_tokens, level)
            passage = result.passage if verdict == MARKED else None
            yield replace(result, verdict=verdict, passage=passage, adjusted_p_value=adjusted)


def detect_many(
    texts: Iterable[str | Text],
    key: Key | Source,
    *,
    level: float = DEFAULT_LEVEL,
    fdr: bool = False,
    model: Predictor | None = None,
) -> Iterator[Detection]:
    """As `detect`, in order and in bounded memory. A `Text` also has a name, and may have a prompt.

    With `fdr`, `level` bounds the expected share of unmarked texts among those called marked.
    """
    require_level(level)
    key = as_key(key)
    if model:
        require_usable(key, model)
    results = (_examine(key, *pair, level, model) for pair in score_texts(key, texts))
    return _control_discoveries(results, level) if fdr else results


def detect(
    text: str,
    key: Key | Source,
    *,
    level: float = DEFAULT_LEVEL,
    model: Predictor | None = None,
    prompt: str | Messages | None = None,
) -> Detection:
    """Test whether `text`, or a passage of it, was generated with `key`.

    Args:
        level: The rate of false positives to allow.
        model: A `fairdraw.language.Predictor`, for the model-aware test, which needs far fewer
            tokens. Choose a test before you see either's result.
        prompt: What the text answered, if that is known. Only the model-aware test uses it.
    """
    return next(detect_many([Text("text", text, prompt)], key, level=level, model=model))
