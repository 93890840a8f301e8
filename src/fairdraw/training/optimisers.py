"""Muon for hidden weight matrices, and AdamW for all else.

They are no `torch.optim.Optimizer`s, which import PyTorch's compiler: a second and 150 MB.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from fairdraw.training.plan import Plan
from fairdraw.training.replay import Replayed

_SMALLEST_MATRIX_SIDE = 32
# Beside Muon, the other parameters learn at this share of the plan's rate.
_ADAMW_SHARE = 0.3
_MOMENTUM = 0.9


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


def _muon_step(weights: Sequence[Any], momenta: Sequence[Any], rate: Tensor) -> None:
    torch._foreach_lerp_(momenta, gradients := [each.grad for each in weights], 1 - _MOMENTUM)  # type: ignore[call-overload]
    by_shape = defaultdict(list)
    for pair in zip(weights, torch._foreach_lerp(gradients, momenta, _MOMENTUM), strict=True):  # type: ignore[call-overload]
        by_shape[pair[0].flatten(1).shape].append(pair)
    for (rows, columns), pairs in by_shape.items():
        updates = orthogonalise(torch.stack([direction.flatten(1) for _, direction in pairs]))
        updates = (updates * (rate * max(1, rows / columns) ** 0.5)).contiguous()
        torch._foreach_sub_([weight.view(rows, columns) for weight, _ in pairs], updates.unbind())


class Muon:
    """Orthogonalised Nesterov momentum (Jordan et al., 2024).

    Unlike `torch.optim.Muon`, it takes convolution filters, and does equal shapes in one batch.
    """

    def __init__(self, weights: Sequence[Tensor], rate: float) -> None:
        self.state = {"momentum": [torch.zeros_like(each) for each in weights]}
        self._rate = weights[0].new_tensor(rate)
        self._step = Replayed(partial(_muon_step, weights, self.state["momentum"]))

    def step(self, factor: float) -> None:
        self._step(factor * self._rate)


class AdamW:
    def __init__(self, weights: list[Any], rate: float) -> None:
        self._weights, self._rate = weights, rate
        self.state = {x: [*map(torch.zeros_like, weights)] for x in ("exp_avg", "exp_avg_sq")}
        self.state["step"] = [each.new_zeros(()) for each in weights]

    def step(self, factor: float) -> None:
        means, squares, steps = self.state.values()
        adamw(
            self._weights, [each.grad for each in self._weights], means, squares, [], steps,
            lr=factor * self._rate, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0, fused=True,
            amsgrad=False, maximize=False,
        )  # fmt: skip


def make_optimisers(network: nn.Module, plan: Plan) -> list[AdamW | Muon]:
    """Optimisers that together cover the trainable parameters, whose gradients must stay put."""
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
    return [AdamW(others, rate), *([Muon(matrices, plan.learning_rate)] if matrices else [])]
