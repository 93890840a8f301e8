"""Diffusion models and their kin: train, calibrate, sample, evaluate and export them."""

from fairdraw.diffusion.calibration import calibrate
from fairdraw.diffusion.calibration_store import Calibration
from fairdraw.diffusion.discrete.model import TokenModel
from fairdraw.diffusion.evaluation.evaluating import Evaluation, evaluate
from fairdraw.diffusion.evaluation.trial import Measure
from fairdraw.diffusion.exporting import Exported, export
from fairdraw.diffusion.inversion import Inversion, invert
from fairdraw.diffusion.loading import load_model
from fairdraw.diffusion.model import Model
from fairdraw.diffusion.results import SampleResult
from fairdraw.diffusion.samplers import Sampler, choose_sampler
from fairdraw.diffusion.sampling import sample, sample_batches
from fairdraw.diffusion.training import TrainResult, train
from fairdraw.diffusion.vocoding import Vocoded, mel_spectrogram, vocode
from fairdraw.files.sequences import Corpus, Pairs

__all__ = [
    "Calibration",
    "Corpus",
    "Evaluation",
    "Exported",
    "Inversion",
    "Measure",
    "Model",
    "Pairs",
    "SampleResult",
    "Sampler",
    "TokenModel",
    "TrainResult",
    "Vocoded",
    "calibrate",
    "choose_sampler",
    "evaluate",
    "export",
    "invert",
    "load_model",
    "mel_spectrogram",
    "sample",
    "sample_batches",
    "train",
    "vocode",
]
