"""Muon for hidden weight matrices, and AdamW for all else."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fairdraw.training.plan import Plan

_SMALLEST_MATRIX_SIDE = 32
# Beside Muon, the other parameters learn at this share of the plan's rate.
_ADAMW_SHARE = 0.3


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of B×M×N matrices to about 1, by five Newton-Schulz steps.

    The steps run on the Gram matrix of the shorter side, so the longer side is touched twice.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    matrices = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)
    identity = torch.eye(matrices.shape[1], device=matrices.device)
    # The ridge keeps rounding from making an eigenvalue negative, which the steps would blow up.
    gram, product = matrices @ matrices.mT + 1e-6 * identity, None
    for left in reversed(range(5)):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315) + 3.4445 * identity
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ matrices


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum (Jordan et al., 2024).

    Unlike `torch.optim.Muon`, it takes convolution filters, and does equal shapes in one batch.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, momentum: float = 0.9) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                direction = weight.grad.lerp(state["momentum"], group["momentum"]).flatten(1)
                by_shape[direction.shape].append((weight, direction))
            for (rows, columns), pairs in by_shape.items():
                updates = orthogonalise(torch.stack([direction for _, direction in pairs]))
                rate = group["lr"] * max(1, rows / columns) ** 0.5
                for (weight, _), update in zip(pairs, updates, strict=True):
                    weight.sub_(update.reshape_as(weight), alpha=rate)


def make_optimisers(network: nn.Module, plan: Plan) -> list[torch.optim.Optimizer]:
    """Optimisers that together cover the trainable parameters."""
    trainable = [each for each in network.parameters() if each.requires_grad]
    tables = {id(each.weight) for each in network.modules() if isinstance(each, nn.Embedding)}
    matrices, others = [], []
    for weight in trainable:
        hidden = weight.ndim > 1 and min(weight.shape[:2]) >= _SMALLEST_MATRIX_SIDE
        if plan.optimiser == "muon" and hidden and id(weight) not in tables:
            matrices.append(weight)
        else:
            others.append(weight)
    rate = plan.learning_rate * (_ADAMW_SHARE if plan.optimiser == "muon" else 1)
    adamw = torch.optim.AdamW(others, rate, betas=(0.9, 0.99), weight_decay=0, fused=True)
    return [adamw, Muon(matrices, plan.learning_rate)] if matrices else [adamw]
