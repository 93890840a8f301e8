"""Building networks from their stored descriptions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fairdraw.nets.autoencoder import Autoencoder, AutoencoderConfig, LatentNetwork
from fairdraw.nets.embedding import TimeEmbedding
from fairdraw.nets.mlp import MLP, MLPConfig
from fairdraw.nets.quantiser import Quantiser, QuantiserConfig
from fairdraw.nets.stock_unet import StockUNet
from fairdraw.nets.token_networks import EmbeddingNetwork, HubMaskedNetwork, MaskedNetwork
from fairdraw.nets.transformer import TransformerConfig
from fairdraw.nets.unet import CaptionedConfig, UNet, UNetConfig
from fairdraw.nets.wavegrad import WaveGrad, WaveGradConfig

_KINDS: dict[str, tuple[Callable[..., nn.Module], type]] = {
    "unet": (UNet, UNetConfig),
    "captioned_unet": (UNet, CaptionedConfig),
    "mlp": (MLP, MLPConfig),
    "wavegrad": (WaveGrad, WaveGradConfig),
    "autoencoder": (Autoencoder, AutoencoderConfig),
    "quantiser": (Quantiser, QuantiserConfig),
    "masked": (MaskedNetwork, TransformerConfig),
    "embedding": (EmbeddingNetwork, TransformerConfig),
}
_LAST_LAYERS = ("conv2", "conv_out", "to_out.0", "outer", "exit", "gain")
_FAST_SHARE = 0.375


def build_network(description: Mapping[str, Any]) -> Any:
    """A new network of `description["kind"]`, whose residual branches and output start at 0."""
    kind, config = description["kind"], description["config"]
    if kind == "diffusers":
        return StockUNet(config)
    if kind == "transformers":
        return HubMaskedNetwork(**config)
    if kind == "latent":
        parts = (config[name] and build_network(config[name]) for name in ("autoencoder", "prior"))
        return LatentNetwork(*parts)
    build, settings = _KINDS[kind]
    return start_at_zero(build(settings(**config)))


def start_at_zero(network: nn.Module) -> nn.Module:
    for name, layer in network.named_modules():
        if name.endswith(_LAST_LAYERS):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)
        # Arithmetic on the meta device would import PyTorch's compiler.
        elif isinstance(layer, TimeEmbedding) and not layer.linear_1.weight.is_meta:
            _ignore_fast_waves(layer.linear_1.weight)
    return network


def _ignore_fast_waves(weight: Tensor) -> None:
    """Keep the weights of the time embedding's fastest waves at 0.

    A short run cannot learn to cancel them, and their jitter from one time step to the next slows
    training and spoils multistep solvers.
    """
    half = weight.shape[1] // 2

    def without_fast(matrix: Tensor) -> Tensor:
        return matrix * (torch.arange(2 * half, device=matrix.device) % half >= _FAST_SHARE * half)

    with torch.no_grad():
        weight.copy_(without_fast(weight))
    weight.register_hook(without_fast)
