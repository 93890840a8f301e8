"""Diffusion models: train them, calibrate a solver to them, and sample from them."""

from fairdraw.diffusion.calibration import calibrate
from fairdraw.diffusion.calibration_store import Calibration
from fairdraw.diffusion.loading import load_model
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.samplers import Sampler, choose_sampler
from fairdraw.diffusion.sampling import SampleResult, sample, sample_batches
from fairdraw.diffusion.training import TrainResult, train

__all__ = [
    "Calibration",
    "Model",
    "SampleResult",
    "Sampler",
    "TrainResult",
    "calibrate",
    "choose_sampler",
    "load_model",
    "sample",
    "sample_batches",
    "train",
]
