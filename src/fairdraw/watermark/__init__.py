"""The tournament watermark of SynthID-Text (Dathathri et al., Nature 2024), and its tests."""

from fairdraw.watermark.alternatives import (
    Threshold,
    binomial_cutoff,
    calibrate_threshold,
    mean_score_test,
    posterior,
    randomisation_test,
)
from fairdraw.watermark.detection import Detection, detect, detect_many
from fairdraw.watermark.keys import Key, key_from_transformers, keygen, load_key
from fairdraw.watermark.tournament import tournament

__all__ = [
    "Detection",
    "Key",
    "Threshold",
    "binomial_cutoff",
    "calibrate_threshold",
    "detect",
    "detect_many",
    "key_from_transformers",
    "keygen",
    "load_key",
    "mean_score_test",
    "posterior",
    "randomisation_test",
    "tournament",
]
