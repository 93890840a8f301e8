"""The watermark inside a user's own call of transformers' `generate`."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor
from transformers.generation.configuration_utils import BaseWatermarkingConfig

from fairdraw.errors import UserError
from fairdraw.watermark.keys import Key, Source, as_key
from fairdraw.watermark.scores import Scores
from fairdraw.watermark.tournament import Mark


class _Processor(LogitsProcessor):  # type: ignore[misc]
    """Made for one call. Its only state is the prompt's length, so drafts can be taken back."""

    def __init__(self, scores: Scores) -> None:
        self._scores = scores
        self._mark: Mark | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._mark = mark = self._mark or Mark(self._scores, input_ids.shape[1])
        laws = scores.float().softmax(-1).numpy(force=True).astype(np.float64)
        marked = [mark(*pair) for pair in zip(laws, input_ids.tolist(), strict=True)]
        return torch.from_numpy(np.stack(marked)).log().to(scores)


class Watermarking(BaseWatermarkingConfig):  # type: ignore[misc]
    """Pass it as `generate(..., do_sample=True, watermarking_config=Watermarking(key))`.

    transformers applies that argument last. One in `logits_processor` would come before the
    temperature and the truncation, which would weaken the mark and change the law.
    """

    def __init__(self, key: Key | Source) -> None:
        self._key = as_key(key)

    def validate(self) -> None:
        """A key is checked when it is loaded."""

    def construct_processor(self, vocab_size: int, device: Any = None) -> _Processor:
        if vocab_size < 0.9 * self._key.vocabulary.size:
            raise UserError(f"The key is for the tokenizer of {self._key.model}, not this model's.")
        return _Processor(self._key.scores)

    # transformers copies, prints and saves configurations. None of that may touch the secret.
    def __deepcopy__(self, memo: dict[int, Any]) -> "Watermarking":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"fairdraw_key": self._key.fingerprint}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict())
