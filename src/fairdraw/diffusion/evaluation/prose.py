"""How sampled text compares with real text: its words, their variety, and copying."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from fairdraw.diffusion.evaluation.trial import Measure

PASSAGE = 50
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Chinese and Japanese mark no words, so each two neighbouring characters stand in for one.
_WORD = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|([^\W\d_{_UNSPACED}]+(?:'[^\W\d_{_UNSPACED}]+)*)")
_MOST_SEARCHED = 50_000_000


def _words(text: str) -> Iterator[str]:
    return (match[1] or match[2] for match in _WORD.finditer(text.lower()))


def _whole_words(passage: str) -> list[str]:
    """Without the first and the last, which the passage's ends may have cut."""
    return list(_words(passage))[1:-1]


def wording(samples: Sequence[str], real: Sequence[str], training: str) -> Iterator[Measure]:
    """Variety is compared at equal numbers of words, as it falls with length."""
    known = set(_words(training[:_MOST_SEARCHED]))
    both = [[_whole_words(text) for text in texts] for texts in (samples, real)]
    total = min(sum(map(len, passages)) for passages in both)
    for passages, suffix in zip(both, ("", "_of_real"), strict=True) if total else ():
        same = "The same for passages of the real text." * bool(suffix)
        sizes = np.array([len(words) for words in passages])
        found = np.array([sum(word in known for word in words) for words in passages])
        note = same or "The share of sampled words that occur in the training text."
        yield Measure.ratio(f"known_words{suffix}", found, sizes, note)
        kept = [
            words[: max(0, total - end + len(words))]
            for words, end in zip(passages, sizes.cumsum(), strict=True)
        ]
        counts = Counter(word for words in kept for word in words)
        shares = np.array([sum(1 / counts[word] for word in words) for words in kept])
        note = same or f"The share of distinct words among {total:,} sampled ones."
        yield Measure.ratio(f"distinct_words{suffix}", shares, np.array([*map(len, kept)]), note)


def copying(samples: Sequence[str], real: Sequence[str], training: str) -> Iterator[Measure]:
    import polars as pl

    notes = {
        "copied_share": f"Samples that share {PASSAGE} characters in a row with the training text.",
        "copied_share_of_real": "The same for real text: what stock phrases give.",
    }
    for (measure, note), texts in zip(notes.items(), (samples, real), strict=True):
        own = [{x[at : at + PASSAGE] for at in range(len(x) - PASSAGE + 1)} for x in texts]
        wanted = list(set().union(*own))
        found = (
            pl.Series([training]).str.extract_many(wanted, overlapping=True)[0] if wanted else []
        )
        shared = set(found)
        yield Measure.share(measure, np.array([bool(each & shared) for each in own]), note)
