"""Muon for hidden weight matrices, and AdamW for all else.

They are no `torch.optim.Optimizer`s, which import PyTorch's compiler, slow and large as it is.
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


def _inverse_roots(gram: Tensor) -> Tensor:
    identity, product = torch.eye(gram.shape[1], device=gram.device), None
    # The ridge keeps rounding from making an eigenvalue negative, which the steps would blow up.
    gram = gram + 1e-6 * identity
    for left in reversed(range(5)):
        factor = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        factor.add_(identity, alpha=3.4445)
        product = factor if product is None else factor @ product
        if left:
            gram = factor @ gram @ factor
    assert product is not None
    return product


def orthogonalise(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Push the singular values of B×M×N matrices to about 1, by five Newton-Schulz steps.

    The steps run on the Gram matrix of the shorter side, so the longer side is touched twice. All
    the stacks have the same shorter side, and take the steps together.
    """
    wide = [each.mT if each.shape[1] > each.shape[2] else each for each in stacks]
    grams = torch.cat([each @ each.mT for each in wide])
    squares = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp(min=1e-24)
    roots = (_inverse_roots(grams / squares) * squares.rsqrt()).split([*map(len, stacks)])
    return [
        each @ root.mT if each.shape[1] > each.shape[2] else root @ each
        for each, root in zip(stacks, roots, strict=True)
    ]


def _muon_step(weights: Sequence[Any], momenta: Any, rate: Tensor) -> None:
    gradients: Any = [each.grad for each in weights]
    torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
    directions = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
    by_side: dict[int, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, shape in enumerate(each.flatten(1).shape for each in weights):
        by_side[min(shape)][shape].append(index)
    for groups in by_side.values():
        stacks = [torch.stack([directions[i].flatten(1) for i in own]) for own in groups.values()]
        for (shape, own), updates in zip(groups.items(), orthogonalise(stacks), strict=True):
            steps, factor = (updates * rate).unbind(), max(1, shape[0] / shape[1]) ** 0.5
            torch._foreach_sub_([weights[i].view(shape) for i in own], steps, alpha=factor)


class Muon:
    """Orthogonalised Nesterov momentum (Jordan et al., 2024).

    Unlike `torch.optim.Muon`, it takes convolution filters, and does alike matrices in one batch.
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
