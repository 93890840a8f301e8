"""diffusers' own network, for the variants that `UNet` does not implement."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


class StockUNet(nn.Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        from diffusers import UNet2DModel  # slow to import

        super().__init__()
        self.unet = UNet2DModel.from_config(dict(config))

    def forward(self, images: Tensor, times: Tensor, classes: Tensor | None = None) -> Tensor:
        learned = self.unet.config.time_embedding_type == "learned"
        return self.unet(images, times.round().long() if learned else times, classes).sample
