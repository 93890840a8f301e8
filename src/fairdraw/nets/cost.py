"""What a network costs to run."""

import time
from typing import Any

import torch
from torch import Tensor, nn


def count_flops(network: nn.Module, *inputs: Tensor | None) -> int:
    """Operations in the convolutions and linear layers of one pass, as direct sums would do it."""
    counts = []

    def count(layer: Any, _: Any, output: Tensor) -> None:
        counts.append(2 * output.numel() * layer.weight[0].numel())

    layers = [each for each in network.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    try:
        with torch.no_grad():
            network(*inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return sum(counts)


def seconds_to_train(network: nn.Module, *inputs: Any) -> float:
    """The time of one pass, forward and back."""
    durations = []
    for _ in range(3):  # the first pass may compile kernels
        started = time.perf_counter()
        network(*inputs).square().mean().backward()
        next(network.parameters()).sum().item()  # waits for the device
        durations.append(time.perf_counter() - started)
    return min(durations)
