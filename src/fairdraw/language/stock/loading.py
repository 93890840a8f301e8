"""Loading a causal model with transformers, for float32 arithmetic."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fairdraw.files.adapters import Adapter
from fairdraw.language.llama import FAMILY
from fairdraw.nets import lora
from fairdraw.nets.pretrained import load_checked


def load_module(folder: Path, device: torch.device, adapter: Adapter | None = None) -> Any:
    from transformers import AutoModelForCausalLM

    dtype = "auto" if device.type == "cuda" else torch.float32
    module = load_checked(AutoModelForCausalLM, folder, dtype)
    if adapter:
        adapter.require_shapes(lora.adaptable(module))
    if device.type == "cuda":
        keep_matrices_narrow(module)
    if adapter:
        # Narrow weights would round a merged update away.
        (lora.attach if device.type == "cuda" else lora.merge)(
            module, adapter.layers, adapter.scale
        )
    return module.float().to(device).eval().requires_grad_(False)


def multiply_into_float32(left: Tensor, right: Tensor) -> Tensor:
    """The product of bfloat16 matrices, summed and returned in float32. Only CUDA has it."""
    return torch.mm(left, right, out_dtype=torch.float32)


class NarrowLinear(nn.Module):
    """A bfloat16 matrix with float32 arithmetic: three bfloat16 terms hold a float32 input."""

    bits: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # Held as integers, which casting the model to float32 leaves alone.
        self.register_buffer("bits", linear.weight.detach().view(torch.int16))
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        rest, terms = inputs.flatten(0, -2), []
        for _ in range(3):
            terms.append(rest.bfloat16())
            rest = rest - terms[-1]
        products = multiply_into_float32(torch.cat(terms), self.bits.view(torch.bfloat16).T)
        outputs = products.unflatten(0, (3, -1)).sum(0).unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


def keep_matrices_narrow(module: Any) -> None:
    """Only in the Llama family, whose code is known to use these layers by calling them."""
    if module.config.model_type in FAMILY:
        for name, layer in list(module.named_modules()):
            if type(layer) is nn.Linear and layer.weight.dtype == torch.bfloat16:
                module.set_submodule(name, NarrowLinear(layer))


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
