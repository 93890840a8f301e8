"""Stored calibrations, filed under all that a fit depends on."""

import hashlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from fairdraw.diffusion.bands import Spectrum
from fairdraw.diffusion.calibrated import Calibrated
from fairdraw.diffusion.model import Model
from fairdraw.files.cache import cache_folder
from fairdraw.files.tensors import TensorFormat

CALIBRATION_FORMAT = TensorFormat("calibration", 1)
_TENSORS = ("weights", "offset", "bands")


@dataclass(frozen=True)
class Calibration:
    """How a fitted solver did on noises that it was not fitted to.

    Attributes:
        error: The mean over those noises of the RMS distance from the fine solution.
        se: The standard error of that mean.
        uncalibrated_error: The same for the multistep solver at as many steps.
    """

    steps: int
    error: float
    se: float
    uncalibrated_error: float
    guidance: float
    fitted_noises: int
    checked_noises: int
    seconds: float

    @property
    def helps(self) -> bool:
        return self.error < self.uncalibrated_error


class CalibrationStore:
    """One model's calibrations at one guidance scale: in its run folder, or else in the cache."""

    def __init__(self, model: Model, guidance: float) -> None:
        self.model, self.guidance = model, guidance
        self._key = hashlib.sha256(f"{model.fingerprint()} {guidance!r}".encode()).hexdigest()[:32]

    def _paths(self) -> dict[int, Path]:
        folders = filter(
            None, [cache_folder("calibrations", create=False), self.model.calibrations]
        )
        found = (path for folder in folders for path in folder.glob(f"{self._key}-*.safetensors"))
        return {int(steps): path for path in found if (steps := path.stem[33:]).isdigit()}

    def step_counts(self) -> list[int]:
        return sorted(self._paths())

    def load(self, steps: int) -> tuple[Calibrated, Calibration] | None:
        if not (path := self._paths().get(steps)):
            return None
        description, arrays = CALIBRATION_FORMAT.read(path)
        device = self.model.device
        weights, offset, bands = (torch.tensor(arrays[name], device=device) for name in _TENSORS)
        spectrum = Spectrum(self.model.codec.shape, device)
        solver = Calibrated(arrays["sigmas"], weights, offset, bands, spectrum)
        return solver, Calibration(**description)

    def save(self, solver: Calibrated, calibration: Calibration) -> None:
        own = self.model.calibrations
        folder = own if own and os.access(own.parent, os.W_OK) else cache_folder("calibrations")
        arrays = {name: getattr(solver, name).numpy(force=True) for name in _TENSORS}
        path = folder / f"{self._key}-{calibration.steps}.safetensors"
        CALIBRATION_FORMAT.write(path, asdict(calibration), {"sigmas": solver.sigmas, **arrays})
