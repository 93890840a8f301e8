"""The vocabularies that models of text are trained with: characters, words or subwords."""

import math
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fairdraw.errors import UserError
from fairdraw.files.scratch import CHUNK_VALUES
from fairdraw.files.tokenizer import Vocabulary

UNKNOWN = "\ufffd"
MAX_SIZE = 100_000
# What it takes to say which character an unknown one was.
UNKNOWN_BITS = math.log2(sys.maxunicode + 1)
_MOST_FITTED_CHARACTERS = 20_000_000
_PIECE = r" ?\p{L}{1,24}| ?\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,8}|\s{1,8}"


@dataclass(frozen=True)
class Rows:
    """Rows of tokens of any lengths, end to end."""

    tokens: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Any]) -> "Rows":
        return cls(np.concatenate([np.asarray(x, np.int32) for x in rows]), _lengths(rows))

    @cached_property
    def _starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    def padded(self, indices: np.ndarray, filler: int) -> np.ndarray:
        places = np.arange(self.lengths[indices].max())
        found = self.tokens.take(self._starts[indices, None] + places, mode="clip")
        return np.where(places < self.lengths[indices, None], found, filler).astype(np.int64)


def _lengths(rows: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _code_points(text: str) -> Iterator[np.ndarray]:
    for start in range(0, len(text) or 1, CHUNK_VALUES):
        part = text[start : start + CHUNK_VALUES].encode("utf-32-le", "surrogatepass")
        yield np.frombuffer(part, np.uint32)


@dataclass(frozen=True)
class Characters:
    """Token 0 is any character that training did not see.

    All vocabularies have `unwritten` tokens, which samples never hold, and say whether they are
    `lossless`: whether tokens give their text back, but for unknown characters.
    """

    alphabet: str
    unwritten: ClassVar[Sequence[int]] = (0,)
    lossless: ClassVar[bool] = True

    @classmethod
    def fit(cls, texts: Sequence[str]) -> "Characters":
        return cls(UNKNOWN + "".join(sorted(set().union(*texts) - {UNKNOWN})))

    def __len__(self) -> int:
        return len(self.alphabet)

    @cached_property
    def _ids(self) -> np.ndarray:
        table = np.zeros(sys.maxunicode + 1, np.min_scalar_type(-len(self)))
        table[[*map(ord, self.alphabet)]] = range(len(self))
        return table

    def encode(self, texts: Sequence[str]) -> Rows:
        parts = [self._ids[points] for points in _code_points("".join(texts))]
        return Rows(np.concatenate(parts), _lengths(texts))

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        """With `continues`, the text begins with the space that joins it to earlier tokens."""
        return "".join(self.alphabet[token] for token in tokens)


@dataclass(frozen=True)
class Words:
    """What lies between spaces, such as phonemes or tags."""

    words: Sequence[str]
    unwritten: ClassVar[Sequence[int]] = (0,)
    lossless: ClassVar[bool] = False

    @classmethod
    def fit(cls, texts: Sequence[str]) -> "Words":
        counts = Counter(word for text in texts for word in text.split() if word != UNKNOWN)
        return cls([UNKNOWN, *(word for word, _ in counts.most_common(MAX_SIZE - 1))])

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    def encode(self, texts: Sequence[str]) -> Rows:
        return Rows.of([[self._ids.get(word, 0) for word in text.split()] for text in texts])

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        return " " * continues + " ".join(self.words[token] for token in tokens)


@dataclass(frozen=True)
class Subwords:
    """A `tokenizer` of the tokenizers package, as JSON: a hub model's, or one fitted here."""

    tokenizer: str
    unwritten: Sequence[int] = (0,)
    lossless: bool = True

    @classmethod
    def fit(cls, texts: Sequence[str], size: int) -> "Subwords":
        """Merges of characters and not of bytes, so that no token is part of a Chinese one."""
        from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

        alphabet = Characters.fit(texts).alphabet
        tokenizer = Tokenizer(models.BPE(unk_token=UNKNOWN))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_PIECE), "isolated")
        tokenizer.decoder = decoders.Fuse()
        trainer = trainers.BpeTrainer(
            vocab_size=len(alphabet) + size,
            min_frequency=5,
            show_progress=False,
            special_tokens=[UNKNOWN],
            initial_alphabet=list(alphabet),
        )
        parts = [text[at : at + 10_000] for text in texts for at in range(0, len(text), 10_000)]
        stride = 1 + sum(map(len, texts)) // _MOST_FITTED_CHARACTERS
        tokenizer.train_from_iterator(parts[::stride], trainer)
        return cls(tokenizer.to_str())

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.from_json(self.tokenizer, specials_as_text=not self.lossless)

    def __len__(self) -> int:
        return self._vocabulary.size

    def encode(self, texts: Sequence[str]) -> Rows:
        return Rows.of(self._vocabulary.encode_plain(texts))

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        lead = self._vocabulary.encode("a", False) * continues
        text = self._vocabulary.decode([*lead, *tokens], specials=True)
        return text[len(self._vocabulary.decode(lead, specials=True)) :]


Symbols = Characters | Words | Subwords
_KINDS: dict[str, Any] = {"characters": Characters, "words": Words, "subwords": Subwords}


def check_vocabulary(choice: str | None) -> None:
    is_size = choice and choice.isdecimal() and len(choice) < 9 and 0 < int(choice) <= MAX_SIZE
    if not (choice is None or choice in _KINDS or is_size):
        raise UserError(
            f"--vocabulary is {', '.join(_KINDS)}, or a number of subwords up to {MAX_SIZE:,}, "
            f"not {choice!r}."
        )


def fit_symbols(texts: Sequence[str], choice: str) -> Symbols:
    if choice == "subwords":  # so many that each is seen often
        choice = str(int(np.clip(sum(map(len, texts)) // 2000, 100, 8000)))
    return Subwords.fit(texts, int(choice)) if choice.isdecimal() else _KINDS[choice].fit(texts)


def usual_vocabulary(rows: Sequence[str]) -> str:
    """For one side of a table of pairs."""
    sample = rows[:: 1 + len(rows) // 20_000]
    words = [word for row in sample for word in row.split()]
    if len(words) >= 1.5 * len(sample) and len(set(words)) <= min(1000, len(words) / 20):
        return "words"
    return "characters" if np.mean(_lengths(sample)) <= 32 else "subwords"


def describe_symbols(symbols: Symbols) -> dict[str, Any]:
    config = {each.name: getattr(symbols, each.name) for each in fields(symbols)}
    return {"kind": type(symbols).__name__.lower(), "config": config}


def build_symbols(description: Mapping[str, Any]) -> Symbols:
    return _KINDS[description["kind"]](**description["config"])
