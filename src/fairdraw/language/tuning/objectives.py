"""The losses of supervised tuning and of DPO, on one scorer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from fairdraw.language.tuning.examples import Example
from fairdraw.language.tuning.trees import Answer, passes
from fairdraw.training import team

Score = Callable[[Sequence[Answer]], Tensor]


def dpo_loss(chosen: ArrayLike | Tensor, rejected: ArrayLike | Tensor, beta: float = 0.1) -> Tensor:
    """Each pair's loss (Rafailov et al., arXiv 2305.18290).

    `chosen` and `rejected` are the answers' log-probabilities less those under the reference.
    """
    return -functional.logsigmoid(beta * (torch.as_tensor(chosen) - torch.as_tensor(rejected)))


@dataclass
class TextObjective(ABC):
    """A batch is a list of passes, each a list of examples that fill about `pass_rows` rows."""

    examples: Sequence[Example]
    pass_rows: int
    replays = False

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: np.ndarray, generator: object = None) -> list[list[list[int]]]:
        limits = self.pass_rows, team.current().size
        return [list(passes(indices.tolist(), lambda i: self.examples[i].answers, *limits))]

    def answers(self, indices: Iterable[int]) -> list[Answer]:
        return [answer for index in indices for answer in self.examples[index].answers]

    def loss(self, network: nn.Module, *batch: Any) -> tuple[Tensor, float]:
        indices = [index for group in batch[0] for index in group]
        return self._loss(network(self.answers(indices)), indices)

    @abstractmethod
    def _loss(self, scores: Tensor, indices: list[int]) -> tuple[Tensor, float]: ...

    @torch.no_grad()
    def scores(
        self, score: Score, tell: Callable[[float], None], first: Sequence[int] = ()
    ) -> np.ndarray:
        """Every answer's log-probability, in order. Rows with one prompt share a pass.

        The examples `first` pass just as a batch of them does. Narrow arithmetic rounds
        differently in other company, which would blur the first loss.
        """
        rest = np.setdiff1d(np.arange(len(self)), first)
        groups = [*self.batch(np.array(first, int))[0], *self.batch(rest)[0]]
        found: dict[int, Tensor] = {}
        results = team.current().spread(groups, lambda group: score(self.answers(group)).cpu())
        for group, scores in zip(groups, results, strict=True):
            counts = [len(self.examples[index].answers) for index in group]
            found.update(zip(group, scores.split(counts), strict=True))
            tell(len(found) / len(self))
        return torch.cat([found[index] for index in range(len(self))]).numpy(force=True)

    @abstractmethod
    def measures(self, scores: np.ndarray, before: np.ndarray) -> dict[str, np.ndarray]:
        """Each example's figures, from its `scores` now and before tuning."""

    def weights(self) -> np.ndarray:
        """How much each example counts in a measure."""
        return np.ones(len(self))


class Supervised(TextObjective):
    """The mean over answers' tokens of minus their log-probability."""

    def _loss(self, scores: Tensor, indices: list[int]) -> tuple[Tensor, float]:
        return -scores.sum(), sum(answer.scored for answer in self.answers(indices))

    def weights(self) -> np.ndarray:
        return np.array([sum(x.scored for x in example.answers) for example in self.examples])

    def measures(self, scores: np.ndarray, before: np.ndarray) -> dict[str, np.ndarray]:
        owners = np.repeat(np.arange(len(self)), [len(each.answers) for each in self.examples])
        return {"loss": -np.bincount(owners, scores) / self.weights()}


@dataclass
class Preference(TextObjective):
    """DPO. `reference` has the `scores` of the policy that tuning starts from."""

    beta: float
    reference: np.ndarray = field(default_factory=lambda: np.empty(0))

    def _loss(self, scores: Tensor, indices: list[int]) -> tuple[Tensor, float]:
        gains = scores.view(-1, 2) - scores.new_tensor(self.reference.reshape(-1, 2)[indices])
        return dpo_loss(gains[:, 0], gains[:, 1], self.beta).sum(), len(indices)

    def measures(self, scores: np.ndarray, before: np.ndarray) -> dict[str, np.ndarray]:
        chosen, rejected = (scores - before).astype(float).reshape(-1, 2).T
        return {
            "accuracy": (1 + np.sign(chosen - rejected)) / 2,
            "loss": dpo_loss(chosen, rejected, self.beta).numpy(),
        }
