"""The training loop. It knows nothing of the task but what an `Objective` tells it."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from fairdraw.errors import UserError
from fairdraw.training import team
from fairdraw.training.optimisers import make_optimisers
from fairdraw.training.plan import Plan
from fairdraw.training.run import part_of

log = logging.getLogger(__name__)

_MOST_BAD_STEPS_IN_A_ROW = 10
_ORDER_STREAM, _STEP_STREAM = 0, 1


class Objective(Protocol):
    """A data set with its loss.

    All that is random is drawn for the whole step before the batch is cut into micro-batches, and
    the loop divides once, so accumulation cannot change a result.
    """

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
        self._device = next(network.parameters()).device
        # Accelerate fixes the precision for the process, and applies it to the GPU only.
        bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if bf16 else "no"
        self._accelerator = Accelerator(device_placement=False, mixed_precision=precision)
        # Gradients are added up here, once a step, so processes may take unequal shares of it.
        self._network = self._accelerator.prepare_model(network.train(), evaluation_mode=True)
        self._optimisers, self._team = make_optimisers(network, plan), team.current()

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
        weights = list(self._weights.values())
        loss = self._accumulate_gradients()
        norm = self._accelerator.clip_grad_norm_(weights, 1.0)
        if not math.isfinite(loss + float(norm)):
            log.warning("Step %d was skipped: its loss or gradient was not finite.", self.step + 1)
            return math.nan
        factor = self.plan.rate_factor(self.step, self.seconds)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = optimiser.defaults["lr"] * factor
            optimiser.step()
        with torch.no_grad():
            share = self.plan.averaging_weight(self.step + 1)
            torch._foreach_lerp_(list(self.average.values()), weights, share)  # type: ignore[arg-type]
        return loss

    def _accumulate_gradients(self) -> float:
        plan, device = self.plan, self._device
        seeds = np.random.SeedSequence([plan.seed, _STEP_STREAM, self.step]).generate_state(2)
        indices = batch_indices(plan, self.step, len(self.objective))
        batch = self.objective.batch(indices, torch.Generator().manual_seed(int(seeds[0])))
        batch = [part[self._team.rank :: self._team.size] for part in batch]
        self._network.zero_grad()
        total, count = torch.zeros((), device=device), 0.0
        # Dropout draws from the global generators, which the caller gets back untouched.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(int(seeds[1]) + self._team.rank)
            for start in range(0, len(batch[0]), plan.micro_batch_size):
                rows = (part[start : start + plan.micro_batch_size] for part in batch)
                moved = (part.to(device) if isinstance(part, Tensor) else part for part in rows)
                loss, counted = self.objective.loss(self._network, *moved)
                self._accelerator.backward(loss)
                total, count = total + loss.detach(), count + counted
        if self._team.size > 1:
            for weight in self._weights.values():
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            self._team.add_up([total, *(weight.grad for weight in self._weights.values())])
            count = sum(self._team.gather(count))
        count = count or 1
        gradients = [each.grad for each in self._weights.values() if each.grad is not None]
        torch._foreach_div_(gradients, count)
        return total.item() / count

    def state(self) -> dict[str, np.ndarray]:
        """The weights, their average, the optimisers' state, each step's loss and the time."""
        tensors: dict[str, Tensor] = {f"weights/{n}": w for n, w in self._weights.items()}
        tensors |= {f"average/{name}": weight for name, weight in self.average.items()}
        for index, optimiser in enumerate(self._optimisers):
            for place, entries in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser/{index}/{place}/{k}": v for k, v in entries.items()}
        arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        arrays |= {f"constants/{name}": array for name, array in self.constants.items()}
        return arrays | {"losses": np.array(self.losses), "seconds": np.array(self.seconds)}

    @torch.no_grad()
    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self.losses, self.seconds = state["losses"].tolist(), float(state["seconds"])
        self.constants = part_of(state, "constants")
        for name, weight in self._weights.items():
            weight.copy_(torch.tensor(state[f"weights/{name}"]))
            self.average[name].copy_(torch.tensor(state[f"average/{name}"]))
        for index, optimiser in enumerate(self._optimisers):
            entries: dict[int, dict[str, Tensor]] = {}
            for name, array in part_of(state, f"optimiser/{index}").items():
                place, key = name.split("/")
                entries.setdefault(int(place), {})[key] = torch.tensor(array)
            optimiser.load_state_dict({**optimiser.state_dict(), "state": entries})
