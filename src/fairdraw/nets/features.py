"""Features from frozen hub models: of images, to compare them, and of captions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fairdraw.errors import UserError
from fairdraw.files.hub import find_model_file, text_model_folder
from fairdraw.nets.pretrained import load_checked
from fairdraw.nets.products import with_fast_products
from fairdraw.training.devices import choose_device

DINOV2 = "facebook/dinov2-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MOST_TOKENS = 128
# The ImageNet statistics that DINOv2 was trained with.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH_SIZE = 16


class ImageFeatures:
    """The class token of DINOv2 (Oquab et al., arXiv 2304.07193), on images scaled to `side`."""

    def __init__(self, model: str = DINOV2, side: int = 224, device: str | None = None) -> None:
        from transformers import Dinov2Model  # slow to import

        find_model_file(model, ["config.json"])  # for its clear errors
        self._side, self._device = side, choose_device(device)
        self._network = (
            with_fast_products(Dinov2Model.from_pretrained(model)).to(self._device).eval()
        )

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> np.ndarray:
        """N×C×H×W grey or RGB images in [−1, 1] → N × width features."""
        mean, deviation = torch.tensor([_MEAN, _DEVIATION], device=self._device)[..., None, None]
        features = []
        for start in range(0, len(images), _BATCH_SIZE):
            batch = torch.tensor(images[start : start + _BATCH_SIZE]).float().to(self._device)
            scaled = functional.interpolate(batch, self._side, mode="bicubic", antialias=True)
            pixels = ((scaled.clamp(-1, 1) + 1) / 2 - mean) / deviation
            features.append(self._network(pixel_values=pixels).pooler_output.numpy(force=True))
        return np.concatenate(features)


@lru_cache(maxsize=1)
def _text_encoder(model: str) -> tuple[Any, Any]:
    from transformers import AutoModelForTextEncoding, AutoTokenizer

    folder = text_model_folder(model)
    network = load_checked(AutoModelForTextEncoding, folder, torch.float32, unused="pooler")
    return AutoTokenizer.from_pretrained(folder), with_fast_products(network).eval()


@torch.no_grad()
def text_features(model: str, texts: Sequence[str]) -> np.ndarray:
    """N × width: the mean of an encoder's last states, over a text's first 128 tokens."""
    (tokenizer, network), found = _text_encoder(model), dict[str, np.ndarray]()
    if any(len(text) > 1_000_000 for text in texts):
        raise UserError("A caption is over the limit of 1,000,000 characters. Shorten it.")
    distinct = sorted(set(texts), key=lambda text: (len(text), text))
    for start in range(0, len(distinct), 64):
        part = distinct[start : start + 64]
        options = {"padding": True, "truncation": True, "max_length": _MOST_TOKENS}
        inputs = tokenizer(part, return_tensors="pt", return_token_type_ids=False, **options)
        shares = functional.normalize(inputs["attention_mask"].float(), p=1)[..., None]
        found.update(zip(part, (network(**inputs)[0] * shares).sum(1).numpy(), strict=True))
    return np.stack([found[text] for text in texts])
