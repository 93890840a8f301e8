"""The denoising loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fairdraw.diffusion.model import Model
from fairdraw.files.datasets import Dataset

# The share of examples shown without their class, which teaches the model that guidance needs.
UNLABELLED_SHARE = 0.1


@dataclass(frozen=True)
class Denoising:
    """Squared error of the model's target at uniformly drawn time steps: DDPM's simple loss."""

    model: Model
    data: Dataset

    def __len__(self) -> int:
        return len(self.data.examples)

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> list[Tensor]:
        """Noisy inputs, time steps, targets and, with classes, the labels."""
        model, count = self.model, len(indices)
        clean = model.codec.encode(self.data.examples[indices])
        noise = torch.randn(clean.shape, generator=generator)
        # One time step from each slice of the schedule: still uniform, with less variance.
        slices = torch.randperm(count, generator=generator)
        shares = (slices + torch.rand(count, generator=generator, dtype=torch.float64)) / count
        times = (shares * len(model.schedule)).long()
        signal, spread = model.schedule.scales(times, clean)
        targets = {
            "epsilon": noise,
            "v_prediction": signal * noise - spread * clean,
            "sample": clean,
        }
        batch = [model.schedule.add_noise(clean, noise, times), times, targets[model.target]]
        if self.data.labels is None:
            return batch
        share = 0 if model.guidance is None else UNLABELLED_SHARE
        hidden = torch.rand(count, generator=generator) < share
        labels = torch.from_numpy(self.data.labels[indices])
        return [*batch, labels.masked_fill(hidden, len(model.class_names))]

    def loss(self, network: nn.Module, *batch: Any) -> tuple[Tensor, float]:
        noisy, times, target, *labels = batch
        # A checkpoint may append a learned variance, which is not trained here.
        predicted = network(noisy, times, *labels)[:, : target.shape[1]]
        return (predicted - target).square().sum(), target.numel()
