"""Image features for comparing sets of images."""

import numpy as np
import torch
from torch.nn import functional

from fairdraw.files.hub import find_model_file
from fairdraw.training.devices import choose_device

DINOV2 = "facebook/dinov2-small"
# The ImageNet statistics that DINOv2 was trained with.
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH_SIZE = 16


class ImageFeatures:
    """The class token of DINOv2 (Oquab et al., arXiv 2304.07193), on images scaled to `side`."""

    def __init__(self, model: str = DINOV2, side: int = 224, device: str | None = None) -> None:
        from transformers import Dinov2Model  # slow to import

        find_model_file(model, ["config.json"])  # for its clear errors
        self._side, self._device = side, choose_device(device)
        self._network = Dinov2Model.from_pretrained(model).to(self._device).eval()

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
