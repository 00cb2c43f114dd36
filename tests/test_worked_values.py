"""J = ‖w − (2, 1)‖² and Ω = ‖w‖², through a real Trainer, against closed forms."""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.testing import assert_close

from tests.training import TOO_SHORT_TO_SETTLE, Recorder, trainer
from torch_normnets.callbacks import MaxNorm, NormBudget, NormPenalty

pytestmark = TOO_SHORT_TO_SETTLE

BEST = torch.tensor([[2.0, 1.0]])
ROOT_5 = math.sqrt(5)
SGD = partial(torch.optim.SGD, lr=0.1)
LBFGS = partial(torch.optim.LBFGS, line_search_fn="strong_wolfe")


class Bowl(LightningModule):
    def __init__(self, start, optimizer):
        super().__init__()
        self.layer = torch.nn.Linear(2, len(start), bias=False)
        self.layer.weight.data.copy_(start)
        self.make_optimizer = optimizer

    def training_step(self, batch, batch_idx):
        return (self.layer.weight - BEST).square().sum()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


def fit(callback, steps, start=BEST, optimizer=SGD, **options):
    model = Bowl(start, optimizer)
    trainer(callback, max_steps=steps, **options).fit(model, [0] * steps)
    return model.layer.weight.detach()


@pytest.mark.parametrize(("optimizer", "steps"), [(SGD, 100), (LBFGS, 2)])
@pytest.mark.parametrize("alpha", [0.5, 3.0])
def test_a_penalty_shrinks_the_optimum_and_logs_its_radius(alpha, optimizer, steps):
    logger = Recorder()
    w = fit(NormPenalty(alpha), steps, optimizer=optimizer, logger=logger)
    assert_close(w, BEST / (1 + alpha))
    assert logger.last("NormPenalty/implied_radius") == pytest.approx(ROOT_5 / (1 + alpha))


def test_an_l1_penalty_subtracts_half_its_strength():
    assert_close(fit(NormPenalty(1.0, p=1), 100), BEST - 0.5)


def test_the_first_update_is_four_times_the_rate():
    budget = NormBudget(1.0, power=2, lr=0.01)
    fit(budget, 1)
    assert budget.multiplier.item() == pytest.approx(0.04)


@pytest.mark.parametrize(
    ("lr", "optimizer", "steps", "tolerance"),
    [
        (0.1, SGD, 300, 1e-4),
        (0.3, LBFGS, 60, 1e-3),
        ("auto", SGD, 500, 1e-4),
        ("auto", partial(torch.optim.SGD, lr=0.01), 700, 1e-3),
        ("auto", partial(torch.optim.Adam, lr=0.02), 1000, 1e-3),
        ("auto", LBFGS, 300, 1e-3),
    ],
)
def test_an_active_limit_converges(lr, optimizer, steps, tolerance):
    budget = NormBudget(1.0, power=2, lr=lr)
    assert_close(fit(budget, steps, optimizer=optimizer), BEST / ROOT_5, rtol=tolerance, atol=0)
    assert budget.multiplier.item() == pytest.approx(ROOT_5 - 1, rel=2 * tolerance)


@pytest.mark.parametrize("lr", [0.1, "auto"])
def test_an_inactive_limit_leaves_the_multiplier_at_zero(lr):
    budget = NormBudget(9.0, power=2, lr=lr)
    assert_close(fit(budget, 100, start=0 * BEST), BEST)
    assert budget.multiplier == 0


def test_projected_descent():
    assert_close(fit(MaxNorm(1.0), 50, start=0 * BEST), BEST / ROOT_5)


UNITS = torch.tensor([[1.8, 2.4], [0.12, -0.16], [-2.0, 1.5]])  # lengths 3, 0.2 and 2.5
STILL = partial(torch.optim.SGD, lr=0)


def test_a_limit_per_unit():
    logger = Recorder()
    w = fit(MaxNorm(1.0), 1, UNITS, STILL, logger=logger, log_every_n_steps=1)
    assert_close(w.norm(dim=1), torch.tensor([1, 0.2, 1]))
    assert torch.equal(w[1], UNITS[1])
    assert {name: points[0][1] for name, points in logger.curves.items()} == pytest.approx(
        {
            "MaxNorm/norm_max/layer.weight": 1,
            "MaxNorm/norm_mean/layer.weight": 2.2 / 3,
            "MaxNorm/at_limit/layer.weight": 2 / 3,
            "MaxNorm/violation/layer.weight": 0,  # they were put inside before the step
            "epoch": 0,
        },
        abs=1e-6,
    )


@pytest.mark.parametrize("per", ["tensor", "global"])
def test_a_limit_on_the_whole_tensor(per):
    assert_close(fit(MaxNorm(1.0, per=per), 1, UNITS, STILL), UNITS / math.sqrt(15.29))
