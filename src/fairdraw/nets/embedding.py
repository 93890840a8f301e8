"""How networks are told the time step and the caption."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def sinusoids(times: Tensor, width: int, cosines_first: bool = True, shift: float = 0) -> Tensor:
    """N times → N × `width` waves whose frequencies fall geometrically from 1 to about 1e-4."""
    half = width // 2
    rungs = torch.arange(half, device=times.device, dtype=torch.float32)
    angles = times[:, None].float() * torch.exp(-math.log(10_000) * rungs / (half - shift))
    waves = [angles.cos(), angles.sin()] if cosines_first else [angles.sin(), angles.cos()]
    return functional.pad(torch.cat(waves, 1), (0, width % 2))


class TimeEmbedding(nn.Module):
    def __init__(self, waves: int, width: int) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(waves, width)
        self.linear_2 = nn.Linear(width, width)

    def forward(self, waves: Tensor) -> Tensor:
        return self.linear_2(functional.silu(self.linear_1(waves.to(self.linear_1.weight.dtype))))


class CaptionEmbedding(nn.Sequential):
    def __init__(self, features: int, width: int) -> None:
        super().__init__(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))
