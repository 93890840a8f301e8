"""Choosing the runtime for a checkpoint."""

import logging
import sys
from pathlib import Path
from typing import Any

from fairdraw.errors import UserError
from fairdraw.files.adapters import CONFIG, Adapter
from fairdraw.files.hub import read_model_json
from fairdraw.files.weights import list_weights
from fairdraw.language.interface import LanguageModel
from fairdraw.language.llama import Llama, UnsupportedError
from fairdraw.language.llama_weights import LlamaWeights

log = logging.getLogger(__name__)

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/dri", "/dev/nvgpu")
_CAUSAL_ENDINGS = ("CausalLM", "LMHeadModel", "ConditionalGeneration")


def resolve_device(name: str | None) -> str:
    """As `choose_device`, but without importing torch where the answer is plainly the CPU."""
    no_driver = sys.platform == "linux" and not any(Path(path).exists() for path in _GPU_DRIVERS)
    if name == "cpu" or (name in (None, "auto") and no_driver):
        return "cpu"
    from fairdraw.training.devices import choose_device

    return str(choose_device(name))


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """The configuration of a causal language model."""
    if (config := read_model_json(str(folder), ["config.json"])) is None:
        if (folder / CONFIG).is_file():
            raise UserError(f"{name} is an adapter. Name its model, and give it with --adapter.")
        raise UserError(f"{name} has no config.json, so it is not a transformers language model.")
    kinds = config.get("architectures") or []
    if config.get("is_encoder_decoder") or not all(
        kind.endswith(_CAUSAL_ENDINGS) for kind in kinds
    ):
        raise UserError(f"{name} is a {', '.join(kinds)}. Give a causal language model.")
    return config


def _fast_path(
    stored: LlamaWeights, device: str, weights: str, adapter: Adapter | None
) -> LanguageModel:
    if device == "cpu":
        from fairdraw.language.cpu.runtime import CpuLlama

        return CpuLlama(stored, weights != "stored", adapter)
    import torch

    from fairdraw.training.devices import has_triton

    if weights == "int8" or not has_triton(place := torch.device(device)):
        raise UnsupportedError(f"the device {device}")
    from fairdraw.language.cuda.runtime import CudaLlama

    return CudaLlama(stored, place, adapter)


def load_network(
    name: str, folder: Path, device: str, weights: str, adapter: Adapter | None = None
) -> LanguageModel:
    """`weights` is "stored", "int8", or "smallest" for int8 wherever that is implemented."""
    config = read_config(name, folder)
    try:
        stored = LlamaWeights(Llama.from_config(config), list_weights(folder))
        if adapter:
            adapter.require_shapes(stored.shapes())
        return _fast_path(stored, device, weights, adapter)
    except UnsupportedError as error:
        if weights == "int8":
            raise UserError(
                f"--weights int8 needs the CPU fast path, which does not cover {error}."
            ) from error
        log.info("Running %s through transformers: the fast path lacks %s.", name, error)

    import torch

    from fairdraw.language.stock.loading import load_module
    from fairdraw.language.stock.pooled import PooledModel, can_pool
    from fairdraw.language.stock.separate import SeparateModel

    module = load_module(folder, place := torch.device(device), adapter)
    if can_pool(module.config):
        return PooledModel(module, place, graphs=place.type == "cuda")
    return SeparateModel(module, place)
