"""A picture of how the first samples took shape."""

import math
from pathlib import Path

import numpy as np
import torch

from fairdraw.diffusion.conditioning import Conditioned
from fairdraw.diffusion.discrete.model import TextTokens
from fairdraw.diffusion.samplers import Sampler
from fairdraw.diffusion.solvers import Step
from fairdraw.errors import UserError
from fairdraw.files import pictures
from fairdraw.files.atomic import atomic_path, refuse_overwrite

_SHOWN_SAMPLES = 4
_MOST_FRAMES = {".png": 12, ".gif": 50}


def check_trajectory(
    path: Path, model: Conditioned, samples_path: Path | None, force: bool
) -> None:
    if isinstance(model.codec, TextTokens):
        if path.suffix.lower() != ".txt":
            raise UserError(f"For text, --trajectory writes a .txt file, not {path.name}.")
    elif not model.makes_images or model.codec.data_shape[0] not in (1, 3):
        raise UserError("--trajectory shows grey or RGB images only. Leave it out.")
    elif path.suffix.lower() not in _MOST_FRAMES:
        raise UserError(f"--trajectory writes a .png strip or a .gif, not {path.name}.")
    if samples_path and samples_path.resolve() == path.resolve():
        raise UserError("--trajectory and --out name the same file. Change one.")
    refuse_overwrite(path, force)


class TrajectoryRecorder:
    """Keeps evenly spaced steps of the first samples, and their end."""

    def __init__(
        self, path: Path, sampler: Sampler, samples_path: Path | None, force: bool
    ) -> None:
        self._path, self._codec, self._last = path, sampler.model.codec, sampler.steps - 1
        check_trajectory(path, sampler.model, samples_path, force)
        kept = np.linspace(0, self._last, _MOST_FRAMES[path.suffix.lower()]).round().astype(int)
        self._frames: dict[int, list[np.ndarray]] = {i: [] for i in [*kept.tolist(), sampler.steps]}

    def record(self, indices: range, index: int, step: Step) -> None:
        if indices.start >= _SHOWN_SAMPLES or index not in self._frames:
            return
        views = {index: (step.state / math.hypot(1, step.sigma), step.clean)}
        if index == self._last:
            views[index + 1] = (step.result, step.result)
        for frame, pair in views.items():
            shown = torch.stack(pair, 1)[: _SHOWN_SAMPLES - indices.start]
            images = pictures.to_bytes(self._codec.decode(shown.flatten(0, 1)))
            self._frames[frame] += list(images.reshape(-1, 2, *images.shape[1:]))

    def save(self) -> None:
        frames = np.array(list(self._frames.values()))
        with atomic_path(self._path) as staged:
            pictures.save_trajectory(staged, frames[:, :, 0], frames[:, :, 1])
