"""The training loop. It knows nothing of the task but what an `Objective` tells it."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fairdraw.errors import UserError
from fairdraw.training import team
from fairdraw.training.devices import repeatable
from fairdraw.training.optimisers import make_optimisers
from fairdraw.training.plan import Plan
from fairdraw.training.replay import Replayed
from fairdraw.training.run import part_of

log = logging.getLogger(__name__)

_MOST_BAD_STEPS_IN_A_ROW = 10
_ORDER_STREAM, _STEP_STREAM = 0, 1


class Objective(Protocol):
    """A data set with its loss.

    All that is random is drawn for the whole step before the batch is cut into micro-batches, and
    the loop divides once, so accumulation cannot change a result.
    """

    @property
    def replays(self) -> bool:
        """Whether the loss of batches of one shape can be `Replayed`."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray, generator: torch.Generator) -> Sequence[Any]:
        """Tensors or lists, of equal length: a row for each index, or for each group of them."""

    def loss(self, network: nn.Module, *batch: Any) -> tuple[Tensor, float]:
        """The summed loss of some rows of a batch, and what to divide the sum by."""


@dataclass(frozen=True)
class Update:
    """A finished step. Its `loss` is NaN if the step was skipped."""

    step: int
    seconds: float
    loss: float
    share_done: float


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(size)


def batch_indices(plan: Plan, step: int, size: int) -> np.ndarray:
    """The examples of a step: each epoch visits all of them once, in an order of its own."""
    visits = step * plan.batch_size + np.arange(plan.batch_size)
    epochs, places = np.divmod(visits[visits < (plan.examples or math.inf)], size)
    return np.concatenate(
        [_epoch_order(plan.seed, int(e), size)[places[epochs == e]] for e in np.unique(epochs)]
    )


def _back_propagate(objective: Objective, network: nn.Module, *rows: Any) -> tuple[Tensor, float]:
    loss, count = objective.loss(network, *rows)
    loss.backward()
    return loss.detach(), count


def _one_gradient(weights: Sequence[Tensor]) -> Tensor:
    """A vector of which every weight's gradient is a part, for good."""
    # Parts start on whole cache lines, as kernels like them.
    sizes = [-(-each.numel() // 16) * 16 for each in weights]
    whole = weights[0].new_zeros(sum(sizes))
    for weight, part in zip(weights, whole.split(sizes), strict=True):
        weight.grad = part[: weight.numel()].view_as(weight)
    return whole


class Trainer:
    """Trains `network` on its own device, and keeps the `average` of its trainable weights.

    Data order and randomness follow from the seed and the step alone, so `state` is all that an
    exact resume needs. It includes the `constants`, arrays that a job cannot make again.
    """

    def __init__(self, network: nn.Module, objective: Objective, plan: Plan) -> None:
        self.objective, self.plan = objective, plan
        self.losses: list[float] = []
        self.seconds = 0.0
        self.constants: dict[str, np.ndarray] = {}
        self._weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
        self.average = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._gradient = _one_gradient([*self._weights.values()])
        work = partial(_back_propagate, objective, network.train())
        self._back_propagate = Replayed(work) if objective.replays else work
        self._optimisers, self._team = make_optimisers(network, plan), team.current()
        self._ahead: dict[int, tuple[list[Any], int]] = {}

    @property
    def step(self) -> int:
        return len(self.losses)

    def updates(self) -> Iterator[Update]:
        """Train to the end of the plan. Time spent by the consumer counts against it."""
        self.seconds = self._team.from_leader(self.seconds)
        started = time.monotonic() - self.seconds
        while self.plan.share_done(self.step, self.seconds) < 1:
            self.losses.append(self._take_step())
            self.seconds = self._team.from_leader(time.monotonic() - started)
            recent = self.losses[-_MOST_BAD_STEPS_IN_A_ROW:]
            if sum(map(math.isnan, recent)) == _MOST_BAD_STEPS_IN_A_ROW:
                raise UserError(
                    f"The loss was not finite for {len(recent)} steps in a row. The last "
                    "checkpoint is kept. Start again with a lower --learning-rate."
                )
            done = self.plan.share_done(self.step, self.seconds)
            yield Update(self.step, self.seconds, self.losses[-1], done)

    def _take_step(self) -> float:
        total, count = self._accumulate_gradients()
        norm = torch.linalg.vector_norm(self._gradient)
        if self.plan.share_done(self.step + 1, self.seconds) < 1:  # while a GPU is at work
            self._ahead = {self.step + 1: self._draw(self.step + 1)}
        loss, length = total.item() / count, norm.item() / count
        if not math.isfinite(loss + length):
            log.warning("Step %d was skipped: its loss or gradient was not finite.", self.step + 1)
            return math.nan
        self._gradient /= count * max(1, length)
        with torch.no_grad():
            for optimiser in self._optimisers:
                optimiser.step(self.plan.rate_factor(self.step, self.seconds))
            share = self.plan.averaging_weight(self.step + 1)
            torch._foreach_lerp_([*self.average.values()], [*self._weights.values()], share)
        return loss

    def _draw(self, step: int) -> tuple[list[Any], int]:
        """This process's share of a step's batch, and its seed for dropout."""
        seeds = np.random.SeedSequence([self.plan.seed, _STEP_STREAM, step]).generate_state(2)
        indices, helpers = batch_indices(self.plan, step, len(self.objective)), self._team
        batch = self.objective.batch(indices, torch.Generator().manual_seed(int(seeds[0])))
        parts = [part[helpers.rank :: helpers.size] for part in batch]
        if self._gradient.is_cuda:  # or copying them would wait for the last step's update
            parts = [x.contiguous().pin_memory() if isinstance(x, Tensor) else x for x in parts]
        return parts, int(seeds[1]) + helpers.rank

    def _accumulate_gradients(self) -> tuple[Tensor, float]:
        """The summed loss, and what to divide it and the gradient by."""
        batch, seed = self._ahead.get(self.step) or self._draw(self.step)
        device, size = self._gradient.zero_().device, self.plan.micro_batch_size
        total, count, on_gpu = torch.zeros((), device=device), 0.0, self._gradient.is_cuda
        with repeatable(device, seed):
            for start in range(0, len(batch[0]), size):
                rows = (part[start : start + size] for part in batch)
                moved = (
                    x.to(device, non_blocking=on_gpu) if isinstance(x, Tensor) else x for x in rows
                )
                loss, counted = self._back_propagate(*moved)
                total, count = total + loss, count + counted
        # Gradients are added up once a step, so processes may take unequal shares of it.
        self._team.add_up(total, self._gradient)
        return total, sum(self._team.gather(count)) or 1

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {f"weights/{n}": w for n, w in self._weights.items()}
        tensors |= {f"average/{name}": weight for name, weight in self.average.items()}
        for index, optimiser in enumerate(self._optimisers):
            for key, own in optimiser.state.items():
                tensors |= {f"optimiser/{index}/{place}/{key}": x for place, x in enumerate(own)}
        return tensors

    def state(self) -> dict[str, np.ndarray]:
        """The weights, their average, the optimisers' state, each step's loss and the time."""
        arrays = {name: tensor.numpy(force=True) for name, tensor in self._tensors().items()}
        arrays |= {f"constants/{name}": array for name, array in self.constants.items()}
        return arrays | {"losses": np.array(self.losses), "seconds": np.array(self.seconds)}

    @torch.no_grad()
    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """An optimiser's state may be left out where it is still zero."""
        self.losses, self.seconds = state["losses"].tolist(), float(state["seconds"])
        self.constants = part_of(state, "constants")
        for name, tensor in self._tensors().items():
            if name in state or not name.startswith("optimiser/"):
                tensor.copy_(torch.tensor(state[name]))
