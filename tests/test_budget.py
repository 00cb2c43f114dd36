"""The default rule of NormBudget, against exact solutions."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from scipy.optimize import brentq
from sklearn.linear_model import lars_path
from torch import nn
from torch.testing import assert_close

from tests.training import Regression, batches, repeated, resuming, trainer
from torch_normnets.callbacks import MaxNorm, NormBudget

OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.01, momentum=0.8),
    "Adam": partial(torch.optim.Adam, lr=0.02),
    "RMSprop": partial(torch.optim.RMSprop, lr=0.01),
}


def regression():
    x = torch.randn(60, 12) * torch.logspace(-0.5, 0.5, 12)
    return x, x @ torch.randn(12, 2), nn.Linear(12, 2, bias=False)


def fit(layer, x, y, optimizer, *callbacks, steps=700):
    """The norms of the units after each step."""
    optimizer, history = optimizer(layer.parameters()), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    handles = [callback.attach(layer, optimizer, steps=steps) for callback in callbacks]
    for _ in range(steps):
        optimizer.zero_grad()
        ((layer(x) - y).square().sum() / len(x)).backward()
        optimizer.step()
        schedule.step()
        history.append(layer.weight.detach().double().clone())
    for handle in handles:
        handle.remove()
    return torch.stack(history)


def ridge(x, y, radius):
    """The best weights within a radius, and the α of α‖w‖²."""
    x, y = x.double().numpy(), y.double().numpy()

    def solve(alpha):
        return np.linalg.solve(x.T @ x / len(x) + alpha * np.eye(12), x.T @ y / len(x))

    alpha = brentq(lambda alpha: np.linalg.norm(solve(alpha)) - radius, 0, 1e4)
    return torch.tensor(solve(alpha).T).float(), alpha


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("per", ["global", "unit"])
def test_any_optimizer_reaches_the_constrained_optimum_and_never_leaves_the_ball(name, per):
    (x, y, layer), budget = regression(), NormBudget(1.0, power=2, per=per)
    history = fit(layer, x, y, OPTIMIZERS[name], budget)
    parts = [ridge(x, part, 1) for part in ([y] if per == "global" else y.split(1, 1))]
    assert_close(layer.weight, torch.cat([w for w, _ in parts]), rtol=0, atol=3e-3)
    assert budget.multiplier.flatten().tolist() == pytest.approx([a for _, a in parts], rel=0.01)
    assert history.flatten(1 if per == "global" else 2).norm(dim=-1).max() < 1 + 1e-6
    assert budget.satisfied
    assert budget.violation.abs().max() < 1e-5


def test_projection_alone_does_not_under_adam():
    x, y, layer = regression()
    fit(layer, x, y, OPTIMIZERS["Adam"], MaxNorm(1.0, per="global"))
    assert (layer.weight - ridge(x, y, 1)[0]).abs().max() > 0.1


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_l1_budget_gives_the_lasso_with_its_exact_zeros(name):
    x, y, layer = regression()
    history = fit(layer, x, y, OPTIMIZERS[name], NormBudget(2.0, p=1, per="unit"))
    for found, target in zip(layer.weight.detach().numpy(), y.T, strict=True):
        path = lars_path(x.double().numpy(), target.double().numpy(), method="lasso")[2]
        expected = np.array([np.interp(2, abs(path).sum(0), entry) for entry in path])
        assert found == pytest.approx(expected, abs=0.02)
        assert (found == 0).tolist() == (expected == 0).tolist()
    assert history[70:].abs().sum(-1).max() < 2 * (1 + 1e-6)


@pytest.mark.parametrize("p", [1, 2])
def test_weights_that_start_outside_come_in_gradually_within_a_tenth_of_the_run(p):
    x, y, layer = regression()
    layer.weight.data *= 10 / layer.weight.norm(p)
    norms = (
        fit(layer, x, y, OPTIMIZERS["Adam"], NormBudget(1.0, p=p), steps=300).flatten(1).norm(p, 1)
    )
    assert (norms[1:] / norms[:-1]).min() > 0.85 < norms[0] / 10
    assert norms[28] > 1.01
    assert norms[29:].max() < 1 + 1e-6


def test_a_group_is_released_when_the_loss_pulls_it_inward():
    x, y, layer = regression()
    layer.weight.data *= 50
    answer, budget = torch.linalg.lstsq(x, y).solution.T, NormBudget(8.0)
    fit(layer, x, y, OPTIMIZERS["SGD"], budget, steps=2000)
    assert answer.norm() < 7
    assert_close(layer.weight, answer, rtol=0, atol=0.02)
    assert budget.multiplier == 0


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(OPTIMIZERS["SGD"], weight_decay=5),
        partial(torch.optim.AdamW, lr=0.02, weight_decay=3),
    ],
)
def test_weight_decay_can_still_take_the_weights_inside(optimizer):
    (x, y, free), limited = regression(), nn.Linear(12, 2, bias=False)
    fit(free, x, y, optimizer)
    limited.weight.data *= 10
    fit(limited, x, y, optimizer, NormBudget(1.3 * free.weight.norm().item()))
    assert limited.weight.norm() < 1.05 * free.weight.norm()


def test_a_tighter_limit_on_the_same_weights_is_not_made_up_for():
    (x, y, alone), both = regression(), nn.Linear(12, 2, bias=False)
    y[:, 1] *= 0.02
    both.weight.data = alone.weight.data.mul_(10).clone()
    fit(alone, x, y, OPTIMIZERS["SGD"], MaxNorm(0.9), steps=2000)
    fit(both, x, y, OPTIMIZERS["SGD"], MaxNorm(0.9), NormBudget(1.0), steps=2000)
    assert_close(both.weight, alone.weight, rtol=0, atol=0.01)


def test_half_precision_is_never_over():
    x, y, layer = regression()
    history = fit(layer.bfloat16(), x.bfloat16(), y.bfloat16(), OPTIMIZERS["Adam"], NormBudget(1.0))
    assert 0.99 < history.flatten(1).norm(dim=1).max() <= 1


def test_an_assigned_budget_is_in_force():
    class Scheduled(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.norms.append(torch.cat([self.first.weight, self.last.weight.T], 1).norm().item())
            budget.max_value = {20: 0.5, 40: 1.5}.get(batch_idx, budget.max_value)

    model, budget = Scheduled(), NormBudget(1.0)
    model.norms = []
    trainer(budget, max_epochs=1).fit(model, repeated(90))
    assert [model.norms[i] for i in (20, 21, 40, 89)] == pytest.approx([1, 0.5, 0.5, 1.5], rel=1e-5)
    assert model.norms[41] < 0.8  # it grows by training, and is not blown up


@pytest.mark.filterwarnings("ignore:Be aware")
@pytest.mark.parametrize("lr", ["auto", 0.1])
def test_the_multiplier_carries_on_under_a_slightly_different_budget(lr, tmp_path):
    before, after = NormBudget(1.0, lr=lr), NormBudget(1.01, lr=lr)
    saver = ModelCheckpoint(tmp_path, "half")
    trainer(before, saver, max_epochs=8, enable_checkpointing=True).fit(Regression(), batches())
    trainer(after, max_steps=57).fit(Regression(), batches(), ckpt_path=tmp_path / "half.ckpt")
    assert after.multiplier.item() == pytest.approx(before.multiplier.item(), rel=0.15)


def test_a_fit_that_stops_while_they_come_in_returns_weights_that_are_inside():
    model, budget = Regression(), NormBudget(0.5)
    model.on_train_epoch_end = lambda: setattr(model.trainer, "should_stop", True)
    with pytest.warns(UserWarning, match="still bringing the weights in"):
        trainer(budget, max_epochs=1000).fit(model, batches())
    assert torch.cat([model.first.weight, model.last.weight.T], 1).norm() < 0.50001
    assert budget.satisfied


def test_a_loose_l1_budget_does_no_harm():
    x = torch.randn(512, 20)
    y = x[:, :1].relu() - x[:, 1:2].abs()
    net = nn.Sequential(
        nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    NormBudget(100, p=1).attach(net, optimizer, steps=600)
    for _ in range(600):
        optimizer.zero_grad()
        (error := (net(x) - y).square().mean()).backward()
        optimizer.step()
        schedule.step()
    assert error / y.var() < 0.001
    assert sum(layer.weight.abs().sum() for layer in net[::2]) < 100.001


@pytest.mark.parametrize("p", [1, 2])
def test_a_budget_that_is_never_reached_changes_no_bit(p):
    def run(*callbacks):
        torch.manual_seed(0)
        x, y, layer = regression()
        return fit(layer, x, y, OPTIMIZERS["Adam"], *callbacks, steps=100)

    free = run()
    budget = NormBudget(1.001 * free.flatten(1).norm(p, 1).max().item(), p=p)
    assert torch.equal(run(budget), free)
    assert budget.multiplier == 0


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("per", ["global", "unit"])
@pytest.mark.parametrize("is_second_fit", [False, True])
def test_a_layer_that_is_frozen_no_longer_moves(p, per, is_second_fit):
    class Freezing(Regression):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.freeze_first()

        def freeze_first(self):
            self.frozen = self.first.requires_grad_(False).weight.clone()
            self.zero_grad()

    model, budget = Freezing(), NormBudget(0.5, p=p, per=per)
    if is_second_fit:
        trainer(budget, max_epochs=1).fit(model, batches())
        model.freeze_first()
    trainer(budget, max_epochs=3).fit(model, batches())
    assert torch.equal(model.first.weight, model.frozen)
    assert model.last.weight.data.norm(p, None if per == "global" else 1).max() == pytest.approx(
        0.5
    )


@pytest.mark.parametrize(("p", "limit"), [(1, 12.0), (2, 2.0)])
def test_a_used_budget_leaves_a_fresh_model_alone(p, limit):
    budget = NormBudget(limit, p=p)
    trainer(budget, max_epochs=3).fit(Regression(), batches())
    assert budget.multiplier > 0
    model = Regression(optimizer=partial(torch.optim.SGD, lr=0))
    trainer(budget, max_epochs=1).fit(model, batches())
    assert_close(model.state_dict(), Regression().state_dict(), rtol=0, atol=0)
    assert budget.multiplier == 0


def total_norm(state, p):
    return torch.cat([state["first.weight"], state["last.weight"].T], 1).norm(p).item()


class Validated(Regression):
    seen = ()

    def validation_step(self, batch, batch_idx):
        self.seen += (copy.deepcopy(self.state_dict()),)
        self.log("loss", self.parts(batch)[0])


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("weights_only", [False, True])
def test_what_is_validated_and_saved_is_inside_while_the_weights_come_in(p, weights_only, tmp_path):
    model = Validated()
    saver = ModelCheckpoint(tmp_path, monitor="loss", save_weights_only=weights_only)
    callbacks = NormBudget(0.3, p=p), EarlyStopping("loss", 1e3, patience=1), saver
    with pytest.warns(UserWarning, match="still bringing the weights in"):
        trainer(*callbacks, max_epochs=1000, enable_checkpointing=True).fit(
            model, batches(), batches(1)
        )
    saved = torch.load(saver.best_model_path, weights_only=True)["state_dict"]
    assert [total_norm(state, p) for state in (*model.seen, saved)] == pytest.approx([0.3] * 3)
    assert any(torch.equal(saved["last.weight"], state["last.weight"]) for state in model.seen)


@pytest.mark.parametrize("p", [1, 2])
def test_validating_saving_and_resuming_do_not_disturb_the_entry(p, tmp_path):
    def run(*saver, validation=None, **resume):
        model = Validated()
        fitter = trainer(
            NormBudget(0.3, p=p), *saver, max_steps=60, enable_checkpointing=bool(saver)
        )
        fitter.fit(model, repeated(2), validation, **resume)
        return model.state_dict()

    plain, saver = run(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    assert_close(run(saver, validation=batches(1)), plain, rtol=0, atol=0)
    assert_close(run(**resuming(tmp_path / "step=2.ckpt")), plain, rtol=0, atol=0)


def test_the_budget_holds_while_layers_are_frozen_and_thawed_by_turns():
    model = Regression()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    NormBudget(2.0).attach(model, optimizer, steps=1000)
    for step, batch in enumerate(batches(90)):
        model.first.requires_grad_(step % 3 != 1), model.last.requires_grad_(step % 3 != 2)
        optimizer.zero_grad()
        model.training_step(batch, 0).backward()
        optimizer.step()
        assert step % 3 or total_norm(model.state_dict(), 2) < 2.0001
