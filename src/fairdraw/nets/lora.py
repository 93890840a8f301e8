"""Low-rank adaptation (Hu et al., arXiv 2106.09685) of linear and convolutional layers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.files.adapters import Factors
from fairdraw.nets.layers import PixelLinear

# α over the rank, unless a user says otherwise.
SCALE = 2


class LoRA(nn.Module):
    """What an adapter adds to a layer's output: `scale` × `up` @ `down` applied to its input."""

    def __init__(self, factors: Factors, scale: float) -> None:
        super().__init__()
        self.down, self.up = (nn.Parameter(torch.tensor(factor)) for factor in factors)
        self.scale = scale

    def forward(self, layer: Any, inputs: Tensor) -> Tensor:
        down, up = self.down, self.scale * self.up
        if isinstance(layer, nn.Conv2d):
            low = functional.conv2d(inputs, down, None, layer.stride, layer.padding, layer.dilation)
            return functional.conv2d(low, up)
        if isinstance(layer, PixelLinear):
            return (inputs.movedim(1, -1) @ down.T @ up.T).movedim(-1, 1)
        return inputs @ down.T @ up.T


def is_transposed(layer: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer whose weight is inputs × outputs."""
    return type(layer).__name__ == "Conv1D"


def adaptable(network: nn.Module) -> dict[str, tuple[int, ...]]:
    """The weight's shape, outputs first, of each layer that can take an adapter."""
    layers: dict[str, Any] = dict(network.named_modules())
    return {
        name: tuple(layer.weight.shape)[:: -1 if is_transposed(layer) else 1]
        for name, layer in layers.items()
        if isinstance(layer, nn.Linear | nn.Conv2d) or is_transposed(layer)
    }


def count_parameters(shape: tuple[int, ...], rank: int) -> int:
    """Of the adapter of a weight of this shape."""
    return rank * (shape[0] + math.prod(shape[1:]))


def new_factors(shapes: Mapping[str, tuple[int, ...]], rank: int, seed: int) -> dict[str, Factors]:
    """`down` is random as a new layer's weight is, and `up` is zero, so the update is zero."""
    generator, layers = torch.Generator().manual_seed(seed), {}
    for name, (outputs, *inputs) in sorted(shapes.items()):
        down = (2 * torch.rand(rank, *inputs, generator=generator) - 1) / math.prod(inputs) ** 0.5
        up = torch.zeros(outputs, rank, *[1] * (len(inputs) - 1))
        layers[name] = Factors(down.numpy(), up.numpy())
    return layers


def _add_update(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + layer.lora(layer, inputs[0])


def attach(network: nn.Module, layers: Mapping[str, Factors], scale: float) -> None:
    """Freeze the network, and give each named layer a `lora`. Its own weights keep their names."""
    network.requires_grad_(False)
    for name, factors in layers.items():
        layer = network.get_submodule(name)
        layer.lora = LoRA(factors, scale)
        layer.register_forward_hook(_add_update)


def factors_among(weights: Mapping[str, np.ndarray]) -> dict[str, Factors]:
    """The adapters in a network's weights, by their layers' names."""
    layers = (name.removesuffix(".lora.up") for name in weights if name.endswith(".lora.up"))
    return {x: Factors(weights[f"{x}.lora.down"], weights[f"{x}.lora.up"]) for x in layers}


@torch.no_grad()
def merge(network: nn.Module, layers: Mapping[str, Factors], scale: float) -> None:
    """Add the updates to the weights. Each gets a new tensor, so one that was tied to it stays."""
    for name, factors in layers.items():
        layer: Any = network.get_submodule(name)
        down, up = (torch.tensor(factor, device=layer.weight.device) for factor in factors)
        update = scale * up.flatten(1) @ down.flatten(1)
        update = update.T if is_transposed(layer) else update.view_as(layer.weight)
        layer.weight = nn.Parameter(layer.weight + update, layer.weight.requires_grad)
