"""A transformers text classifier as a judge."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fairdraw.errors import UserError
from fairdraw.files.journal import Record
from fairdraw.files.names import listing
from fairdraw.nets.pretrained import load_checked
from fairdraw.nets.products import with_fast_products
from fairdraw.stats.classes import Classes


class Classifier:
    """`prediction` is one class's probability, the likeliest of many, or a regression's value."""

    def __init__(self, folder: Path, device: str, positive: str | None) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        module = load_checked(AutoModelForSequenceClassification, folder, torch.float32)
        self._module, self._device = with_fast_products(module).to(device).eval(), device
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        config = module.config
        # RoBERTa's positions start at 2.
        positions = getattr(config, "max_position_embeddings", 2**20) - 2 * (
            "roberta" in config.model_type
        )
        self._most = min(self._tokenizer.model_max_length, positions, 8192)
        self._pads = self._tokenizer.pad_token_id is not None and config.pad_token_id is not None
        self._names = [config.id2label[index] for index in range(config.num_labels)]
        self._separate = config.problem_type == "multi_label_classification"
        classes, self.counted = Classes(self._names), None
        if positive is not None or (len(self._names) == 2 and not self._separate):
            code = 1 if positive is None else classes.choose(positive)
            matching = [name for name in self._names if classes.code(name) == code]
            if len(matching) != 1:
                raise UserError(f"Name one of the classes {listing(self._names)} with --class.")
            self.counted = matching[0]
        many = len(self._names) > 1 and self.counted is None
        self.columns = ("prediction", *(f"p_{name}" for name in self._names if many), "truncated")

    @torch.inference_mode()
    def __call__(self, texts: Sequence[str]) -> list[Record]:
        if len(texts) > 1 and not self._pads:
            return [record for text in texts for record in self([text])]
        inputs = self._tokenizer(
            [text[: 100 * self._most] for text in texts],
            truncation=True,
            max_length=self._most,
            padding=self._pads,
            return_tensors="pt",
            split_special_tokens=True,
        )
        logits = self._module(**inputs.to(self._device)).logits.cpu().double()
        if len(self._names) > 1:
            logits = logits.sigmoid() if self._separate else logits.softmax(1)
        records = []
        for values, encoding in zip(logits.tolist(), inputs.encodings, strict=True):
            if self.counted is not None or len(values) == 1:
                cells = [values[self._names.index(self.counted) if self.counted else 0]]
            else:
                cells = [self._names[values.index(max(values))], *values]
            cells.append(sum(encoding.attention_mask) >= self._most)
            records.append(dict(zip(self.columns, cells, strict=True)))
        return records
