"""Choosing the runtime and the precision for tuning a checkpoint."""

import logging
from pathlib import Path

import torch

from fairdraw.files.weights import list_weights
from fairdraw.language.llama import Llama, UnsupportedError
from fairdraw.language.llama_weights import LlamaWeights
from fairdraw.language.networks import read_config
from fairdraw.language.tuning.scorer import Scorer
from fairdraw.training.devices import has_bfloat16

log = logging.getLogger(__name__)

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def choose_precision(folder: Path, device: torch.device) -> str:
    """bfloat16 where it is fast and rounds no weight."""
    types = {tensor.dtype for tensor in list_weights(folder).values() if len(tensor.shape) == 2}
    return "bfloat16" if types == {"BF16"} and has_bfloat16(device) else "float32"


def load_scorer(
    name: str, folder: Path, device: torch.device, precision: str, adapts_head: bool = False
) -> Scorer:
    if device.type == "cpu":
        try:
            stored = LlamaWeights(
                Llama.from_config(read_config(name, folder)), list_weights(folder)
            )
            if adapts_head:
                raise UnsupportedError("adapters on the output layer")
            from fairdraw.language.tuning.cpu.decoder import CpuScorer

            return CpuScorer(stored, PRECISIONS[precision])
        except UnsupportedError as error:
            log.info("Tuning %s through transformers: the fast path lacks %s.", name, error)
    from fairdraw.language.tuning.stock import StockScorer

    return StockScorer(folder, device, PRECISIONS[precision])
