"""The yardstick for models of tokens: the same transformer, trained to predict the next token."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.utils import parametrize

from fairdraw.diffusion.discrete.examples import examples_of
from fairdraw.diffusion.discrete.masked import RULES, AtRandom
from fairdraw.diffusion.discrete.objectives import OnTokens
from fairdraw.nets.catalogue import start_at_zero
from fairdraw.nets.token_networks import MaskedNetwork
from fairdraw.nets.transformer import MASK, within
from fairdraw.training.loop import Trainer
from fairdraw.training.plan import Plan
from fairdraw.training.run import RUN_FORMAT, Run


class Leftmost(AtRandom):
    def priority(self, scores, new, uniform, done):
        return torch.where(new, -torch.arange(new.shape[1]).double(), math.inf)


RULES["leftmost"] = Leftmost()


class EarlierTaps(torch.nn.Module):
    def forward(self, weight):
        taps = weight[0, 0].numel()
        return weight * (torch.arange(taps) <= taps // 2).view_as(weight[0, 0])


def hide_later(stack, inputs):
    hidden, distances, *rest = inputs
    rows, keys = distances.shape[1:]
    return hidden, distances + 1e7 * torch.ones(rows, keys).triu(1 + keys - rows), *rest


class LeftToRight(MaskedNetwork):
    """It keeps no cache of keys, so its samples say nothing about speed."""

    def __init__(self, config):
        super().__init__(config)
        start_at_zero(self)
        self.stack.register_forward_pre_hook(hide_later)
        for block in self.stack.blocks:
            parametrize.register_parametrization(block.neighbours, "weight", EarlierTaps())

    def every_logit(self, tokens, context):
        earlier = functional.pad(tokens[:, :-1], (1, 0), value=MASK)
        return self.logits(self.states(self.tokens(earlier + 1), context))

    def forward(self, tokens, context):
        return self.every_logit(tokens, context)[tokens == MASK]


class NextToken(OnTokens):
    def batch(self, indices, generator):
        return self.examples.batch(indices, generator)

    def cost(self, network, tokens, context):
        present = within(context.lengths, tokens.shape[1])
        logits = network.every_logit(tokens, context)[present]
        return functional.cross_entropy(logits, tokens[present], reduction="sum")


def train_beside(model, data, seconds):
    """With `model`'s size, plan and codec. It may overfit, so each tenth of the run is kept."""
    stored = RUN_FORMAT.describe(Run(Path(model.name)).checkpoint)["plan"]
    plan = Plan(**stored | {"seconds": seconds, "steps": None})
    torch.manual_seed(0)
    peer = replace(model, network=LeftToRight(model.network.config), name="left to right")
    trainer = Trainer(peer.network, NextToken(peer, examples_of(peer, data)), plan)
    snapshots = {}
    for update in trainer.updates():
        if (stage := int(10 * update.share_done)) and stage not in snapshots:
            snapshots[stage] = {name: x.clone() for name, x in trainer.average.items()}
    peer.network.eval().requires_grad_(False).load_state_dict(trainer.average)
    return peer, snapshots


def exact_bits(peer, data):
    """For each token of held-out data."""
    objective = NextToken(peer, examples_of(peer, data))
    rows = objective.batch(torch.arange(len(objective)).numpy(), torch.Generator().manual_seed(0))
    parts = [
        objective.loss(peer.network, *part)
        for part in zip(*(x.split(32) for x in rows), strict=True)
    ]
    return float(sum(cost for cost, _ in parts)) / sum(size for _, size in parts) / math.log(2)
