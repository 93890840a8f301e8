"""What supervised tuning and DPO both need of a model: the log-probabilities of answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fairdraw.language.tuning.trees import Answer, Tree

# Activations may take this share of the bytes that the weights have in the type of products.
KEPT_SHARE = 0.25
# Logits are made this many at a time.
LOGITS_AT_ONCE = 1 << 23


class Scorer(nn.Module, ABC):
    """A frozen language model, with adapters attached to the layers of `module`.

    Attributes:
        shapes: The outputs and inputs of each layer that can be adapted.
        head: The name of the output layer among them.
        pass_rows: How many tokens a pass should hold.
        room: The bytes that a pass may keep. Past them, it keeps layers' inputs and computes the
            rest again.
    """

    module: nn.Module
    shapes: dict[str, tuple[int, ...]]
    room: float
    head = "lm_head"
    pass_rows = 288

    def forward(self, answers: Sequence[Answer]) -> Tensor:
        """Each answer's log-probability, given its prompt."""
        tree = Tree.of(answers)
        scores = self.predict(tree)
        terms, owners = (torch.from_numpy(x).to(scores.device) for x in (tree.terms, tree.owners))
        return scores.new_zeros(len(answers)).index_add(0, owners, scores[terms])

    @abstractmethod
    def predict(self, tree: Tree) -> Tensor:
        """The log-probability of each of the tree's targets."""
