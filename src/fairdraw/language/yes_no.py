"""A causal model as a judge: its probability of answering yes."""

from collections.abc import Sequence

import numpy as np

from fairdraw.errors import UserError
from fairdraw.files.journal import Record
from fairdraw.files.names import shared_start
from fairdraw.language.interface import Cache, Extension
from fairdraw.language.model import TextModel

_ANSWERS = (("Yes", "yes", "YES", "是"), ("No", "no", "NO", "否"))
_MOST_TOKENS = 2048
_PLACE = "{text}"


class YesNoJudge:
    """`prediction` is P(yes) / (P(yes) + P(no)), and `answered` is that denominator."""

    columns = ("prediction", "answered", "truncated")

    def __init__(self, model: TextModel, question: str) -> None:
        self._model = model
        self._form = question if _PLACE in question else f"{_PLACE}\n\n{question} Answer yes or no."
        self._most = min(_MOST_TOKENS, model.network.context)
        encode = model.tokenizer.encode
        spellings = [
            [encode(gap + word, False) for word in side for gap in ("", " ")] for side in _ANSWERS
        ]
        self._yes, self._no = ([*{ids[0] for ids in side if len(ids) == 1}] for side in spellings)
        if not (self._yes and self._no):
            raise UserError(f"{model.name} has no single tokens for yes and no. Choose another.")
        if len(self._encode("")) > self._most // 2:
            raise UserError(f"The question takes over {self._most // 2:,} tokens. Shorten it.")
        self._places: list[tuple[Cache, list[int]]] = []

    def _encode(self, text: str) -> list[int]:
        prompt, tokenizer = self._form.replace(_PLACE, text), self._model.tokenizer
        if tokenizer.template:
            return tokenizer.encode_chat([{"role": "user", "content": prompt}])
        return tokenizer.encode(f"{prompt}\nAnswer:")

    def _fitting(self, text: str) -> tuple[list[int], bool]:
        """A long text loses its end, and the question stays whole."""
        kept = text[: 20 * self._most]
        while len(tokens := self._encode(kept)) > self._most:
            kept = kept[: int(0.95 * len(kept) * self._most / len(tokens))]
        return tokens, kept != text

    def __call__(self, texts: Sequence[str]) -> list[Record]:
        network, prompts, parts = self._model.network, [*map(self._fitting, texts)], []
        if not network.rewinds:
            self._places = []
        self._places += [(network.open(self._most), []) for _ in prompts[len(self._places) :]]
        for (tokens, _), (cache, held) in zip(prompts, self._places, strict=False):
            # What a place's last prompt began with, such as a system message, is not read again.
            cache.rewind(shared_start([held, tokens[:-1]]))
            held[:] = tokens
            parts.append(Extension(cache, tokens[cache.length :], 1))
        logits = np.concatenate(network.extend(parts)).astype(float)
        yes, no, every = (
            np.logaddexp.reduce(logits[:, ids], 1) for ids in (self._yes, self._no, slice(None))
        )
        either = np.logaddexp(yes, no)
        figures = zip(
            np.exp(yes - either).tolist(), np.exp(either - every).tolist(), prompts, strict=True
        )
        return [
            dict(zip(self.columns, (p, total, cut), strict=True)) for p, total, (_, cut) in figures
        ]
