"""U-Net layers that run on our own kernels where those apply, and on PyTorch's elsewhere."""

from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.training.devices import has_triton


def _kernels_for(tensor: Tensor, *widths: int) -> ModuleType | None:
    """The CPU kernels, if they can serve `tensor` at these channel counts."""
    if not tensor.is_cpu or tensor.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return None
    from fairdraw.nets.cpu import functions, simd  # Numba is slow to import

    return None if any(width % simd.LANES for width in widths) else functions


def _gpu_kernels_for(tensor: Tensor) -> ModuleType | None:
    if not has_triton(tensor.device):
        return None
    from fairdraw.nets.cuda import functions

    return functions


class Conv3x3(nn.Conv2d):
    """A size-keeping convolution that can add an N×C shift and a skip connection as it writes."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)
        self._filters: Tensor | None = None
        self._version_seen: tuple[int, int] | None = None

    def forward(
        self, images: Tensor, shift: Tensor | None = None, skip: Tensor | None = None
    ) -> Tensor:
        if gpu_kernels := _gpu_kernels_for(images):
            out = functional.conv2d(images, self.weight, padding=1)
            return gpu_kernels.Addition.apply(out, self._biases(shift, len(images)), skip)
        kernels = _kernels_for(images, self.in_channels, self.out_channels)
        # Transformed filters are four times the size: over few pixels, reading them costs more
        # than they save.
        if kernels is None or images.numel() < 512 * self.in_channels:
            out = super().forward(images)
            out = out if shift is None else out + shift[:, :, None, None]
            return out if skip is None else out + skip
        # Fused optimisers change weights without counting a version, so training keeps nothing.
        version = None if self.training else (self.weight.data_ptr(), self.weight._version)
        if version is None or version != self._version_seen:
            self._filters, self._version_seen = kernels.transform_filters(self.weight), version
        biases = self._biases(shift, len(images))
        return kernels.Convolution.apply(images, self.weight, self._filters, biases, skip)

    def _biases(self, shift: Tensor | None, count: int) -> Tensor:
        assert self.bias is not None
        return (self.bias if shift is None else self.bias + shift).expand(count, -1)


class NormSiLU(nn.GroupNorm):
    """Group normalisation, a scale and shift by the halves of `modulation` (N×2C), then SiLU."""

    def forward(self, images: Tensor, modulation: Tensor | None = None) -> Tensor:
        weight, bias = self.weight[None], self.bias[None]
        if modulation is not None:
            scale, shift = modulation.chunk(2, 1)
            weight, bias = weight.addcmul(weight, scale), (bias + shift).addcmul(bias, scale)
        if kernels := _gpu_kernels_for(images) or _kernels_for(images, self.num_channels):
            weight, bias = weight.expand(len(images), -1), bias.expand(len(images), -1)
            return kernels.NormSiLU.apply(images, self.num_groups, weight, bias, self.eps)
        normal = functional.group_norm(images, self.num_groups, eps=self.eps)
        return functional.silu(bias[..., None, None].addcmul(normal, weight[..., None, None]))


class PixelLinear(nn.Linear):
    """A linear map of each pixel's channels. As a convolution it takes PyTorch's faster route."""

    def forward(self, images: Tensor) -> Tensor:
        return functional.conv2d(images, self.weight[:, :, None, None], self.bias)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Softmax attention on N × heads × tokens × width tensors."""
    tokens, width = query.shape[2:]
    kernels = _kernels_for(query, tokens, width)
    # Past this many tokens the table of scores outgrows the cache.
    if kernels is None or tokens > 1024 or any(each.requires_grad for each in (query, key, value)):
        return functional.scaled_dot_product_attention(query, key, value)
    scores = kernels.multiply(query, key.transpose(2, 3)).mul_(width**-0.5)
    return kernels.multiply(scores.softmax(-1), value)
