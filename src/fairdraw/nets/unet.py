"""The DDPM U-Net (Ho et al., arXiv 2006.11239) on our fast layers.

Its configuration and parameter names are those of diffusers' `UNet2DModel`, so weights move
between the two unchanged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.nets.embedding import CaptionEmbedding, TimeEmbedding, sinusoids
from fairdraw.nets.layers import Conv3x3, NormSiLU, PixelLinear, attend

# Options of `UNet2DModel` for which only these values are implemented here.
_FIXED_OPTIONS = {
    "act_fn": "silu",
    "center_input_sample": False,
    "class_embed_type": None,
    "downsample_type": "conv",
    "mid_block_scale_factor": 1,
    "mid_block_type": "UNetMidBlock2D",
    "num_train_timesteps": None,
    "time_embedding_type": "positional",
    "upsample_type": "conv",
}
_BLOCK_TYPES = {"DownBlock2D", "AttnDownBlock2D", "UpBlock2D", "AttnUpBlock2D"}
# Early diffusers releases saved attention weights under other names.
_EARLY_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@dataclass(frozen=True)
class UNetConfig:
    """The options of `UNet2DModel` that `UNet` implements, with the same defaults."""

    sample_size: int | Sequence[int]
    block_out_channels: Sequence[int]
    down_block_types: Sequence[str]
    up_block_types: Sequence[str]
    in_channels: int = 3
    out_channels: int = 3
    layers_per_block: int = 2
    add_attention: bool = True
    attention_head_dim: int | None = 8
    attn_norm_num_groups: int | None = None
    downsample_padding: int = 1
    dropout: float = 0.0
    flip_sin_to_cos: bool = True
    freq_shift: float = 0
    norm_eps: float = 1e-5
    norm_num_groups: int = 32
    num_class_embeds: int | None = None
    resnet_time_scale_shift: str = "default"
    time_embedding_dim: int | None = None

    @property
    def embedding_width(self) -> int:
        return self.time_embedding_dim or 4 * self.block_out_channels[0]

    @property
    def modulates(self) -> bool:
        """Whether the time step scales and shifts activations, rather than only shifting them."""
        return self.resnet_time_scale_shift == "scale_shift"

    @classmethod
    def from_diffusers(cls, config: Mapping[str, Any]) -> "UNetConfig | None":
        """The same network, or None if it uses anything that `UNet` does not implement."""
        names = {field.name for field in fields(cls)}
        others = {key: value for key, value in config.items() if key[0] != "_" and key not in names}
        if any(_FIXED_OPTIONS.get(key, ...) != value for key, value in others.items()):
            return None
        if any(field.default is MISSING and field.name not in config for field in fields(cls)):
            return None
        if not {*config["down_block_types"], *config["up_block_types"]} <= _BLOCK_TYPES:
            return None
        return cls(**{key: value for key, value in config.items() if key in names})


@dataclass(frozen=True)
class CaptionedConfig(UNetConfig):
    """Ours alone: conditioned on vectors of this length."""

    caption_width: int = 0


def with_current_names(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A diffusers state dict under the names that diffusers and `UNet` use today."""
    return {
        ".".join(_EARLY_NAMES.get(part, part) for part in name.split(".")): tensor
        for name, tensor in weights.items()
    }


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, config: UNetConfig) -> None:
        super().__init__()
        self.norm1 = NormSiLU(config.norm_num_groups, inputs, config.norm_eps)
        self.conv1 = Conv3x3(inputs, width)
        self.modulates = config.modulates
        self.time_emb_proj = nn.Linear(config.embedding_width, (1 + self.modulates) * width)
        self.norm2 = NormSiLU(config.norm_num_groups, width, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)
        self.conv2 = Conv3x3(width, width)
        self.conv_shortcut = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, images: Tensor, context: Tensor) -> Tensor:
        told = self.time_emb_proj(context)
        shift, modulation = (None, told) if self.modulates else (told, None)
        hidden = self.norm2(self.conv1(self.norm1(images), shift), modulation)
        return self.conv2(self.dropout(hidden), skip=self.conv_shortcut(images))


class Attention(nn.Module):
    def __init__(self, width: int, groups: int | None, config: UNetConfig) -> None:
        super().__init__()
        self.heads = width // (config.attention_head_dim or width)
        self.group_norm = nn.GroupNorm(groups, width, config.norm_eps) if groups else nn.Identity()
        self.to_q, self.to_k, self.to_v = (PixelLinear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(PixelLinear(width, width))

    def forward(self, images: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        normal = self.group_norm(images)
        query, key, value = (
            layer(normal).reshape(count, self.heads, -1, height * width).transpose(2, 3)
            for layer in (self.to_q, self.to_k, self.to_v)
        )
        mixed = attend(query, key, value).transpose(1, 2).reshape(count, height, width, channels)
        return images + self.to_out(mixed.permute(0, 3, 1, 2))


class Downsample(nn.Module):
    def __init__(self, width: int, padding: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2, padding=padding)

    def forward(self, images: Tensor) -> Tensor:
        padded = self.conv.padding != (0, 0)
        return self.conv(images if padded else functional.pad(images, (0, 1, 0, 1)))


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Conv3x3(width, width)

    def forward(self, images: Tensor) -> Tensor:
        return self.conv(functional.interpolate(images, scale_factor=2.0))


class Level(nn.Module):
    """The residual layers at one resolution. `UNet` adds the resampling that follows them."""

    def __init__(
        self, inputs: Sequence[int], width: int, attends: bool, config: UNetConfig
    ) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(each, width, config) for each in inputs)
        self.attentions = nn.ModuleList(
            Attention(width, config.norm_num_groups, config) for _ in inputs if attends
        )
        self.downsamplers, self.upsamplers = nn.ModuleList(), nn.ModuleList()

    def forward(self, layer: int, images: Tensor, context: Tensor) -> Tensor:
        images = self.resnets[layer](images, context)
        return self.attentions[layer](images) if layer < len(self.attentions) else images


class UNet(nn.Module):
    """(N×C×H×W images, N times or one for all, N classes or captions or None) → N×C×H×W."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        self.config = config
        widths, layers = config.block_out_channels, config.layers_per_block
        self.conv_in = nn.Conv2d(config.in_channels, widths[0], 3, padding=1)
        self.time_embedding = TimeEmbedding(widths[0], config.embedding_width)
        if config.num_class_embeds:
            self.class_embedding = nn.Embedding(config.num_class_embeds, config.embedding_width)
        if isinstance(config, CaptionedConfig):
            self.caption_embedding = CaptionEmbedding(config.caption_width, config.embedding_width)

        skips = [widths[0]]
        self.down_blocks = nn.ModuleList()
        for width, kind in zip(widths, config.down_block_types, strict=True):
            inputs = [skips[-1]] + [width] * (layers - 1)
            level = Level(inputs, width, kind.startswith("Attn"), config)
            self.down_blocks.append(level)
            if len(self.down_blocks) < len(widths):
                level.downsamplers.append(Downsample(width, config.downsample_padding))
            skips += [width] * (layers + len(level.downsamplers))

        below = widths[-1]
        self.mid_block = Level([below, below], below, False, config)
        if config.add_attention:
            usual_groups = None if config.modulates else config.norm_num_groups
            groups = config.attn_norm_num_groups or usual_groups
            self.mid_block.attentions.append(Attention(below, groups, config))
        self.up_blocks = nn.ModuleList()
        for width, kind in zip(reversed(widths), config.up_block_types, strict=True):
            inputs = [each + skips.pop() for each in [below] + [width] * layers]
            level = Level(inputs, width, kind.startswith("Attn"), config)
            self.up_blocks.append(level)
            if skips:
                level.upsamplers.append(Upsample(width))
            below = width

        self.conv_norm_out = NormSiLU(config.norm_num_groups, widths[0], config.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], config.out_channels, 3, padding=1)

    def forward(self, images: Tensor, times: Tensor, condition: Tensor | None = None) -> Tensor:
        config = self.config
        waves = config.block_out_channels[0], config.flip_sin_to_cos, config.freq_shift
        context = self.time_embedding(sinusoids(times, *waves))
        if condition is not None:
            embed = self.class_embedding if config.num_class_embeds else self.caption_embedding
            context = context + embed(condition)
        context = functional.silu(context)

        hidden = self.conv_in(images.to(memory_format=torch.channels_last))
        hidden = hidden.contiguous(memory_format=torch.channels_last)
        skips = [hidden]
        level: Any
        for level in self.down_blocks:
            for layer in range(len(level.resnets)):
                skips.append(level(layer, skips[-1], context))
            for downsample in level.downsamplers:
                skips.append(downsample(skips[-1]))
        hidden = self.mid_block(1, self.mid_block(0, skips[-1], context), context)
        for level in self.up_blocks:
            for layer in range(len(level.resnets)):
                hidden = level(layer, torch.cat([hidden, skips.pop()], 1), context)
            for upsample in level.upsamplers:
                hidden = upsample(hidden)
        return self.conv_out(self.conv_norm_out(hidden))
