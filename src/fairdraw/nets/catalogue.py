"""Building our own networks from their stored descriptions."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fairdraw.nets.mlp import MLP, MLPConfig
from fairdraw.nets.unet import UNet, UNetConfig

_LAST_LAYERS = ("conv2", "conv_out", "to_out.0", "outer", "exit", "gain")


def build_network(description: Mapping[str, Any]) -> UNet | MLP:
    """A new network of `description["kind"]`, whose residual branches and output start at 0."""
    config = description["config"]
    network = (
        UNet(UNetConfig(**config)) if description["kind"] == "unet" else MLP(MLPConfig(**config))
    )
    for name, layer in network.named_modules():
        if name.endswith(_LAST_LAYERS):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
    return network
