"""Tuning a language model with LoRA: supervised, or on preferences by DPO."""

from fairdraw.language.tuning.held_out import Comparison
from fairdraw.language.tuning.objectives import dpo_loss
from fairdraw.language.tuning.tuning import TuneResult, tune

__all__ = ["Comparison", "TuneResult", "dpo_loss", "tune"]
