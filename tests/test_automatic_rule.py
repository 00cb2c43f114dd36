"""The default rule of LagrangeConstraint, on problems whose answer is known."""

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.testing import assert_close

from benchmarks.problems import core, further
from benchmarks.problems.ours import in_plain_loop, in_trainer
from benchmarks.problems.problem import X, Y, mlp
from benchmarks.problems.scoring import score
from torch_normnets import LagrangeConstraint


def descend(optimizer, constraint, loss, quantity, steps):
    """The multiplier after each step of a plain loop."""
    history = []
    for t in range(steps):
        optimizer.zero_grad()
        (loss() + constraint(quantity(t))).backward()
        optimizer.step()
        constraint.step()
        history.append(constraint.multiplier)
    return torch.stack(history)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize(
    ("limit", "x", "multiplier"),
    [
        ({"max_value": 1}, 1, 4),
        ({"max_value": 0}, 0, 6),
        ({"min_value": 5}, 5, 4),
        ({"equals": 5}, 5, -4),
        ({"max_value": 10}, 3, 0),
    ],
)
def test_it_finds_the_saddle_point(limit, x, multiplier, scale):
    fabric, constraint = Fabric(accelerator="cpu"), LagrangeConstraint(**limit)
    model = nn.ParameterDict({"x": torch.zeros(())})
    model.constraint = constraint
    _, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.05 / scale))
    for _ in range(600):
        optimizer.zero_grad()
        fabric.backward(scale * (model["x"] - 3) ** 2 + constraint(model["x"]))
        optimizer.step()
        constraint.step()
    assert model["x"].item() == pytest.approx(x, abs=5e-3)
    assert constraint.multiplier.item() == pytest.approx(scale * multiplier, rel=5e-3)
    assert constraint.satisfied


def test_it_takes_the_same_path_in_any_units():
    def path(a, b):
        x = torch.zeros((), dtype=torch.float64, requires_grad=True)
        optimizer, constraint = torch.optim.SGD([x], 0.05 / a), LagrangeConstraint(max_value=b)
        return (
            descend(optimizer, constraint, lambda: a * (x - 3) ** 2, lambda t: b * x, 150) * b / a
        )

    assert path(1, 1).max() > 3.8
    for units in [(2**-20, 1), (2**20, 1), (1, 2**-20), (1, 2**20)]:
        assert_close(path(*units), path(1, 1), rtol=1e-5, atol=1e-6)


NOISES = {
    "normal": lambda shape: 0.3 * torch.randn(shape),
    "rare and large": lambda shape: 0.1 * (50 * (torch.rand(shape) < 0.02) - 1),
    "rare and negative": lambda shape: 0.1 * (1 - 50 * (torch.rand(shape) < 0.02)),
    "log-normal": lambda shape: 0.2 * ((1.2 * torch.randn(shape) - 0.72).exp() - 1),
}


@pytest.mark.parametrize("name", NOISES)
def test_zero_mean_noise_does_not_move_where_it_settles(name):
    x, noise = torch.zeros(200, requires_grad=True), NOISES[name]((2500, 200))
    optimizer, constraint = torch.optim.SGD([x], 0.02), LagrangeConstraint(max_value=0.1, shape=200)
    descend(optimizer, constraint, lambda: (x - 1).square().sum(), lambda t: x + noise[t], 2500)
    assert abs(x.mean() - 0.1) < 0.04 * noise.std()


@pytest.mark.parametrize("at", [2, 500])
def test_it_recovers_from_a_spike_under_a_limit_of_zero(at):
    x = torch.zeros((), requires_grad=True)
    optimizer, constraint = torch.optim.SGD([x], 0.02), LagrangeConstraint(max_value=0)
    history = descend(
        optimizer, constraint, lambda: (x - 1) ** 2, lambda t: x + 1e4 * (t == at), 2000
    )
    assert history[-1].item() == pytest.approx(2, rel=0.02)
    assert history.max() < 30


def test_it_damps_an_equality_that_the_textbook_rule_circles_around():
    def miss(**options):
        x = torch.zeros((), requires_grad=True)
        constraint = LagrangeConstraint(equals=1, **options)
        history = descend(torch.optim.SGD([x], 0.02), constraint, lambda: 2 * x, lambda t: x, 1000)
        return (history[-200:] + 2).abs().max()

    assert miss() < 0.02 < 1 < miss(lr=0.1)


def test_a_limit_that_cannot_be_met_keeps_the_multiplier_finite():
    x, constraint = torch.ones((), requires_grad=True), LagrangeConstraint(max_value=1)
    history = descend(torch.optim.Adam([x]), constraint, lambda: x, lambda t: 2 + x**2, 1500)
    assert 1e3 < history[-1] < 1e11
    assert x.isfinite()
    assert not constraint.satisfied


def test_a_violation_that_falls_in_time_is_not_pushed_harder():
    w = torch.tensor([2.0, 1.0], requires_grad=True)
    start, optimizer = w.detach().clone(), torch.optim.Adam([w], 1e-3)
    constraint, largest = LagrangeConstraint(max_value=1), 0
    for t in range(3000):
        optimizer.zero_grad()
        loss = 1 + (w - start).square().sum()
        (loss + constraint(w.square().sum())).backward()
        optimizer.step()
        constraint.step(loss, progress=(t, 3000))
        largest = max(largest, constraint.multiplier.item())
    assert largest < 3 * (5**0.5 - 1)
    assert constraint.satisfied


def test_a_limit_on_each_sample():
    x, y, net = X[:1280], Y[:1280], mlp(64, 64, 10)
    optimizer, each = (
        torch.optim.Adam(net.parameters(), 3e-3),
        LagrangeConstraint(max_value=0.2, shape=1280),
    )
    for _ in range(60):
        for rows in torch.randperm(1280).split(64):
            optimizer.zero_grad()
            losses = nn.functional.cross_entropy(net(x[rows]), y[rows], reduction="none")
            each(losses, index=rows).backward()
            optimizer.step()
            each.step()
    assert (nn.functional.cross_entropy(net(x), y, reduction="none") <= 0.2).float().mean() >= 0.999


@pytest.mark.parametrize("make", [core.kl_to_reference, core.large_units, further.zero_limit])
def test_a_trainer_and_a_plain_loop_meet_the_limit_alike(make):
    found = score(make, in_trainer, [0])
    assert found.violation < make().slack
    assert found == pytest.approx(score(make, in_plain_loop, [0]))


def test_lbfgs_in_a_plain_loop():
    w, constraint = torch.zeros(2, requires_grad=True), LagrangeConstraint(max_value=1)
    optimizer = torch.optim.LBFGS([w], line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (w - torch.tensor([2, 1])).square().sum() + constraint(w.square().sum())
        loss.backward()
        return loss

    history = []
    for _ in range(400):
        constraint.step(optimizer.step(closure))
        history.append(w.detach().norm())
    assert (torch.stack(history[200:]) - 1).abs().mean() < 0.02


def test_a_short_plain_loop_that_passes_nothing_to_step():
    w, best = torch.zeros(2, requires_grad=True), torch.tensor([2.0, 1.0])
    parts = (lambda: (w - best).square().sum(), lambda t: w.square().sum())
    history = descend(torch.optim.SGD([w], 0.05), LagrangeConstraint(max_value=1), *parts, 300)
    assert abs(history[-1] - (5**0.5 - 1)) < 0.01
