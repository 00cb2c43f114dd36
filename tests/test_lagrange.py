import copy

import pytest
import torch
from lightning.fabric import Fabric
from torch.testing import assert_close

from tests.training import Regression, batches, trainer
from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import DualAscent


def after(constraint, *values, **options):
    history = []
    for value in values:
        constraint(torch.tensor(value), **options)
        constraint.step()
        history.append(constraint.multiplier.tolist())
    return history


def slope(constraint, value, **options):
    x = torch.tensor(value, requires_grad=True)
    return torch.autograd.grad(constraint(x, **options), x)[0].tolist()


@pytest.mark.parametrize(
    ("limit", "expected", "last_slope"),
    [
        ({"max_value": 1}, [1.0, 0.0, 0.5], 0.5),
        ({"min_value": 1}, [0.0, 1.5, 1.0], -1.0),
        ({"equals": 1}, [1.0, -0.5, 0.0], 0.0),
    ],
)
def test_the_textbook_rule_by_hand(limit, expected, last_slope):
    constraint = LagrangeConstraint(**limit, lr=0.5)
    assert after(constraint, 3.0, -2.0, 2.0) == expected
    assert slope(constraint, 7.0) == last_slope


def test_pi_control_by_hand():
    constraint = LagrangeConstraint(max_value=0, lr=0.5, proportional=2, smoothing=0.5, init=1)
    # ξ = 2, then 1.5.
    assert after(constraint, 4.0, 1.0) == [1 + 2 + 2 * 2, 7 + 0.5 - 2 * 0.5]


def test_each_entry_of_a_vector_has_its_own_multiplier():
    constraint = LagrangeConstraint(max_value=[1, 2, 3], lr=1)
    assert after(constraint, [2.0, 2.0, 5.0], [2.0, 3.0, torch.nan]) == [[1, 0, 2], [2, 1, 2]]
    assert LagrangeConstraint(equals=0, shape=(2, 3)).multiplier.shape == (2, 3)


def test_damping():  # C13
    assert LagrangeConstraint(max_value=1, init=2, damping=0)(torch.tensor(4.0)) == 2 * 3
    damped = LagrangeConstraint(max_value=1, init=2, damping=4)
    assert damped(torch.tensor(4.0)) == 2 * 3 + 2 * 9
    assert damped(torch.tensor(-4.0)) == -(2**2) / (2 * 4)
    assert [slope(damped, x) for x in (4.0, 0.75, -4.0)] == [14, 1, 0]
    assert slope(LagrangeConstraint(equals=1, init=2, damping=4), -4.0) == 2 - 20


def test_the_measurement_moves_the_multiplier_and_the_stand_in_gives_the_gradient():
    constraint = LagrangeConstraint(max_value=1, lr=1, damping=2)
    assert after(constraint, 0.0, measured=4) == [3]
    assert slope(constraint, 0.0, measured=torch.tensor(2)) == 3 + 2 * 1


def test_a_step_uses_the_mean_of_training_calls_only():
    constraint = LagrangeConstraint(max_value=0, lr=1)
    for value in (1.0, 2.0, 6.0):
        constraint(torch.tensor(value))
    with torch.no_grad():
        constraint(torch.tensor(100.0))
    constraint.eval()(torch.tensor(100.0))
    constraint.step()
    constraint.step()
    assert constraint.multiplier == 3


def test_state_survives_half_precision_and_is_no_parameter():
    constraint = LagrangeConstraint(max_value=0, lr=1e-3, init=1).bfloat16()
    constraint(torch.ones((), dtype=torch.bfloat16))
    constraint.step()
    assert constraint.multiplier.item() == pytest.approx(1.001)
    assert not [*constraint.parameters(), *constraint.buffers()]
    fresh = LagrangeConstraint(max_value=0)
    fresh.load_state_dict(copy.deepcopy(constraint).state_dict())
    assert fresh.multiplier == constraint.multiplier
    with pytest.raises(RuntimeError, match="has shape"):
        LagrangeConstraint(max_value=0, shape=2).load_state_dict(constraint.state_dict())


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
def test_the_automatic_rule_finds_the_saddle_point(limit, x, multiplier, scale):
    fabric, constraint = Fabric(accelerator="cpu"), LagrangeConstraint(**limit)
    model = torch.nn.ParameterDict({"x": torch.zeros(())})
    model.constraint = constraint
    _, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.05 / scale))
    for _ in range(600):
        optimizer.zero_grad()
        fabric.backward(scale * (model["x"] - 3) ** 2 + constraint(model["x"]))
        optimizer.step()
        constraint.step()
    assert model["x"].item() == pytest.approx(x, abs=5e-3)
    assert constraint.multiplier.item() == pytest.approx(scale * multiplier, rel=5e-3)


def descend(optimizer, constraint, loss, quantity, steps):
    """The multiplier after each step of a plain loop."""
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss() + constraint(quantity())).backward()
        optimizer.step()
        constraint.step()
        history.append(constraint.multiplier.item())
    return torch.tensor(history)


def test_the_automatic_rule_takes_the_same_path_at_any_scale_of_the_loss():
    def path(scale):
        x = torch.zeros((), dtype=torch.float64, requires_grad=True)
        optimizer, constraint = torch.optim.SGD([x], 0.05 / scale), LagrangeConstraint(max_value=1)
        return descend(optimizer, constraint, lambda: scale * (x - 3) ** 2, lambda: x, 60) / scale

    assert path(1).max() > 4
    assert_close(path(2**-20), path(1))
    assert_close(path(2**20), path(1))


def test_a_term_that_dominates_in_other_weights_still_grows_until_it_acts():
    # As in a collapsed VAE: `held` does not move until λ > 1, while the gradient of `free` is 30 λ.
    held, free = weights = [torch.zeros((), requires_grad=True) for _ in range(2)]
    optimizer, constraint = torch.optim.Adam(weights, 1e-2), LagrangeConstraint(min_value=1)

    def loss():
        return (held**2 + 1e-4).sqrt() + held**2 / 10

    def quantity():
        return held + 30 * torch.randn(()).sign() * (free - free.detach())

    descend(optimizer, constraint, loss, quantity, 400)
    assert held.item() > 0.9


def test_a_slow_optimizer_does_not_wind_the_multiplier_up():
    w = torch.tensor([2.0, 1.0], requires_grad=True)
    start, optimizer = w.detach().clone(), torch.optim.Adam([w], 1e-5)
    parts = (lambda: (w - start).square().sum(), lambda: w.square().sum())
    history = descend(optimizer, LagrangeConstraint(max_value=1), *parts, 2000)
    assert 1 < history[-1] < 4 * history[999]  # more would not make Adam any faster


def test_the_noisy_rest_of_a_large_violation_does_not_wind_the_multiplier_up():
    # As in quasimetric RL, which collapses if λ leaps here. The term is all of the gradient.
    w = torch.zeros((), requires_grad=True)
    values = iter(1.3 + 15 * torch.exp(-torch.arange(900) / 30) + 0.05 * torch.randn(900))
    optimizer, constraint = torch.optim.SGD([w], 0), LagrangeConstraint(max_value=1)
    history = descend(optimizer, constraint, lambda: w / 100, lambda: w + next(values), 900)
    assert history[-1] < 4 * history[299]


def test_the_rule_is_the_same_in_torch_as_in_numpy(monkeypatch):
    def path():
        torch.manual_seed(0)
        x, constraint = torch.zeros(2, requires_grad=True), LagrangeConstraint(equals=1)
        parts = (lambda: (x - 3).square().sum(), lambda: x.sum() + torch.randn(()) / 10)
        return descend(torch.optim.SGD([x], 0.05), constraint, *parts, 100)

    expected = path()
    monkeypatch.setattr("torch_normnets.constraints.multiplier.as_array", lambda x: x)  # as a GPU
    assert_close(path(), expected)


def test_a_limit_that_cannot_be_met_keeps_the_multiplier_finite():
    constraint = LagrangeConstraint(max_value=1)
    assert 1e3 < after(constraint, *[2.0] * 1500)[-1] < 1e13


def test_a_constraint_that_nothing_steps_raises():
    model = Regression(LagrangeConstraint(max_value=1))
    trainer(DualAscent(), max_epochs=1).fit(model, batches())
    with pytest.raises(RuntimeError, match=r"DualAscent\(\).*step\(\)"):
        trainer(max_epochs=1).fit(model, batches())


def test_a_model_left_in_eval_mode_still_moves_its_multiplier():
    models = [Regression(LagrangeConstraint(max_value=0.01)) for _ in range(2)]
    for model in (models[0], models[1].eval()):
        trainer(DualAscent(), max_epochs=1).fit(model, batches())
    assert models[0].constraint.multiplier > 0
    assert_close(*(model.constraint.multiplier for model in models))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LagrangeConstraint(), "exactly one"),
        (lambda: LagrangeConstraint(max_value=1, equals=0), "exactly one"),
        (lambda: LagrangeConstraint(max_value=torch.nan), "finite"),
        (lambda: LagrangeConstraint(max_value=[1, 2], shape=3), "does not fit"),
        (lambda: LagrangeConstraint(max_value=1, lr=-1), "positive"),
        (lambda: LagrangeConstraint(max_value=1, init=-1), "init"),
        (lambda: LagrangeConstraint(max_value=1, damping=-1), "damping"),
        (lambda: LagrangeConstraint(max_value=1, proportional=1), "own gains"),
        (lambda: LagrangeConstraint(max_value=1)(torch.ones(8)), "mean over the batch"),
        (lambda: trainer(DualAscent()).fit(Regression(), batches()), "no LagrangeConstraint"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
