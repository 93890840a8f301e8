"""Loading a causal model with transformers, for float32 arithmetic."""

import inspect
from pathlib import Path
from typing import Any

import torch

from fairdraw.files.adapters import Adapter
from fairdraw.nets import lora
from fairdraw.nets.pretrained import load_checked


def load_module(folder: Path, device: torch.device, adapter: Adapter | None = None) -> Any:
    from transformers import AutoModelForCausalLM

    module = load_checked(AutoModelForCausalLM, folder, torch.float32)
    if adapter:
        adapter.require_shapes(lora.adaptable(module))
        lora.merge(module, adapter.layers, adapter.scale)
    return module.to(device).eval().requires_grad_(False)


def cache_argument(module: Any) -> str | None:
    """The name differs between architectures, and between releases of transformers."""
    accepted = inspect.signature(module.forward).parameters
    return next((n for n in ("cache", "past_key_values", "cache_params") if n in accepted), None)


def describe(module: Any, device: torch.device) -> tuple[int, int, str]:
    """The vocabulary, the context and the signature of a `LanguageModel`."""
    config = module.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or 2**20
    size = sum(tensor.nbytes for tensor in module.state_dict().values())
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    return config.vocab_size, context, f"{config.model_type} {size} {device.type} {where}"
