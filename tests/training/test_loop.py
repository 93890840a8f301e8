import math
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fairdraw.errors import UserError
from fairdraw.training.loop import Trainer, batch_indices
from fairdraw.training.optimisers import orthogonalise
from fairdraw.training.plan import Plan

PLAN = Plan(10, None, 16, 16, "muon", 0.02, warmup_steps=2, seed=0)


class Regression:
    """Rows count unequally, as texts of different lengths do."""

    replays = False

    def __init__(self, bad_calls=()):
        self.inputs = torch.randn(50, 32, generator=torch.Generator().manual_seed(0))
        self.bad_calls, self.calls = bad_calls, 0

    def __len__(self):
        return len(self.inputs)

    def batch(self, indices, generator):
        inputs = self.inputs[indices]
        targets = inputs[:, :1] + 0.1 * torch.randn(len(indices), 1, generator=generator)
        return inputs, targets, (1 + indices % 5).tolist()

    def loss(self, network, inputs, targets, counts):
        self.calls += 1
        loss = (network(inputs) - targets).square().flatten() @ torch.tensor(counts).float()
        return loss * (math.nan if self.calls in self.bad_calls else 1), sum(counts)


def trainer(plan=PLAN, dropout=0.0, **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(32, 32), nn.Dropout(dropout), nn.Tanh(), nn.Linear(32, 1))
    return Trainer(network, Regression(**options), plan)


def finish(trainer):
    list(trainer.updates())
    return {name: array for name, array in trainer.state().items() if name != "seconds"}


@pytest.mark.parametrize("optimiser", ["muon", "adamw"])
def test_five_steps_and_five_more_equal_ten(optimiser):
    plan = replace(PLAN, optimiser=optimiser)
    first, second = trainer(plan, dropout=0.3), trainer(plan, dropout=0.3)
    list(islice(first.updates(), 5))
    second.restore(first.state())
    np.testing.assert_equal(finish(second), finish(trainer(plan, dropout=0.3)))


def test_accumulation_changes_no_result():
    whole, split = finish(trainer()), finish(trainer(replace(PLAN, micro_batch_size=3)))
    for name, array in whole.items():
        np.testing.assert_allclose(split[name], array, atol=1e-4)


def test_training_reaches_the_noise_floor():
    assert finish(trainer(replace(PLAN, steps=300)))["losses"][-30:].mean() < 2 * 0.1**2


def test_the_average_is_the_power_law_mean_of_the_weights():
    running = trainer(replace(PLAN, averaging_power=2))
    history = [running.state()["weights/3.bias"].item() for _ in running.updates()]
    expected = np.average(history, weights=np.diff(np.arange(11) ** 3))
    assert running.average["3.bias"].item() == pytest.approx(expected, abs=1e-6)


def test_one_bad_loss_is_skipped_and_a_run_of_them_stops(caplog):
    state = finish(trainer(bad_calls={4}))
    assert np.isnan(state.pop("losses")).nonzero()[0].tolist() == [3]
    assert all(np.isfinite(array).all() for array in state.values())
    assert "Step 4 was skipped" in caplog.text
    with pytest.raises(UserError, match="not finite for 10 steps"):
        finish(trainer(replace(PLAN, steps=99), bad_calls=range(5, 99)))


def test_a_plan_in_seconds_counts_the_time_already_spent():
    resumed = trainer(replace(PLAN, steps=None, seconds=1000.2))
    resumed.restore(resumed.state() | {"seconds": np.array(1000.0)})
    shares = [update.share_done for update in islice(resumed.updates(), 100_000)]
    assert shares[0] > 0.999
    assert shares[-1] == 1


@given(st.integers(1, 40), st.integers(1, 50))
def test_each_epoch_visits_every_example_once(size, batch_size):
    plan = replace(PLAN, batch_size=batch_size)
    order = np.concatenate([batch_indices(plan, step, size) for step in range(size)])
    assert (np.sort(order.reshape(batch_size, size)) == np.arange(size)).all()


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 60))
def test_orthogonalising_applies_the_iteration_to_the_singular_values(rows, columns, rank):
    torch.manual_seed(0)
    matrix = torch.randn(rows, rank) @ torch.randn(rank, columns)
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    wide, tall = orthogonalise([matrix[None], torch.stack([0 * matrix.T, 9 * matrix.T])])
    assert not tall[0].any()
    expected = (left * values @ right).float()
    torch.testing.assert_close(wide[0], expected, atol=0.05, rtol=0)
    torch.testing.assert_close(tall[1], expected.T, atol=0.05, rtol=0)
