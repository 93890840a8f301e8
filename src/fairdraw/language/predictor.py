"""The laws that a given text's tokens would have been drawn from, for model-aware detection."""

from collections.abc import Iterator, Sequence
from typing import Unpack

from fairdraw.files.tokenizer import Tokenizer
from fairdraw.language.interface import Extension
from fairdraw.language.laws import Law
from fairdraw.language.model import Source, TextModel, load_model
from fairdraw.language.options import Options, Prompt, Settings

_UNKNOWN_PROMPT = "Write something."
# A longer text is read in windows, each led in by the prompt and the end of the last.
_WINDOW, _OVERLAP = 1024, 128
_LAWS_AT_ONCE = 96


class Predictor:
    """A model with the sampling options that texts are supposed to have been generated with."""

    def __init__(self, model: TextModel | Source, **options: Unpack[Options]) -> None:
        Settings.from_options(options).sampling.require_choice()
        self._model = model if isinstance(model, TextModel) else load_model(model, draft="none")
        self._settings = Settings.for_model(self._model, options)
        self._settings.sampling.require_choice()

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    def encode_prompt(self, prompt: Prompt | None) -> list[int]:
        if prompt is None:
            prompt = "\n" if self._settings.continues(self._model, "") else _UNKNOWN_PROMPT
        return list(self._settings.request(self._model, prompt).prompt)

    def laws(self, prompt: Sequence[int], tokens: Sequence[int]) -> Iterator[Law]:
        network = self._model.network
        if len(prompt) + len(tokens) > network.context:
            prompt = prompt[-network.context // 2 :]
        window = min(_WINDOW, network.context - len(prompt))
        overlap = min(_OVERLAP, window // 4)
        # The key's tokenizer may have a few ids more than the model. Any stand-in will do.
        tokens, start = [token % network.vocabulary for token in tokens], 0
        while start < len(tokens):
            begin = max(0, start - overlap)
            end = min(len(tokens), begin + window)
            text = [*prompt, *tokens[begin:end]]
            yield from self._read(text[:-1], end - start)
            start = end

    def _read(self, text: list[int], outputs: int) -> Iterator[Law]:
        """The laws after each of the last `outputs` tokens."""
        network, first = self._model.network, len(text) - outputs
        cache = network.open(len(text))
        network.extend([Extension(cache, text[:first], 0)])
        step = _LAWS_AT_ONCE if network.rewinds else 1
        for start in range(first, len(text), step):
            part = text[start : start + step]
            (logits,) = network.extend([Extension(cache, part, len(part))])
            for index, row in enumerate(logits, start + 1):
                yield self._settings.sampling.law(row, text[:index])
