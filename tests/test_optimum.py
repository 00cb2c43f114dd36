"""Any optimizer finds the best weights within a set, against exact answers."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.optimize import lsq_linear
from torch import nn
from torch.testing import assert_close

from tests.test_budget import regression, ridge
from torch_normnets import constrain
from torch_normnets.callbacks import Lipschitz, MaxNorm, NormBudget, Projection
from torch_normnets.constraints import (
    Ball,
    Box,
    ConstraintSet,
    LowRank,
    NonNegative,
    Orthogonal,
    PositiveSemidefinite,
    Rotation,
    Shell,
    Simplex,
    Sparse,
    SpectralBall,
    Sphere,
)

ADAM = partial(torch.optim.Adam, lr=0.05)
SETS = [Ball(0.5), Ball(1.0, p=1), Box(-0.2, 0.3), Simplex(), Sphere(0.5), Shell(0.2, 0.5)]
SETS += [SpectralBall(0.8), PositiveSemidefinite(), Orthogonal(), Rotation(), LowRank(2)]


def muon(parameters):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("Muon came with torch 2.9")
    return torch.optim.Muon(parameters, 0.1, weight_decay=0)


def minimized(layer, loss, *callbacks, optimizer=ADAM, steps=400):
    """The weight after a run whose learning rate falls to zero."""
    optimizers = optimizer(layer.parameters())
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(one, steps) for one in optimizers]
    for callback in callbacks:
        callback.attach(layer, optimizers, steps=steps)
    for _ in range(steps):
        layer.zero_grad()
        loss().backward()
        for one, schedule in zip(optimizers, schedules, strict=True):
            one.step(), schedule.step()
    return torch.cat([x.detach() for x in layer.parameters()])


def toward(target, layer):
    """A loss whose optimum is the projection of `target`, which test_sets checks against scipy."""
    return lambda: (layer.weight.to(target) - target).square().sum()


def square(device="cpu"):
    """A layer and a target, both with a positive determinant."""
    layer = nn.Linear(4, 4, bias=False, device=device)
    layer.weight.data = torch.eye(4, device=device) + layer.weight.data / 2
    target = 1.5 * torch.eye(4) + 0.7 * torch.randn(4, 4)
    target[0] *= target.det().sign()
    return layer, target.to(device)


@pytest.mark.parametrize("onto", SETS, ids=repr)
@pytest.mark.parametrize("optimizer", [ADAM, partial(torch.optim.RMSprop, lr=0.03), muon])
def test_each_set_under_each_optimizer(onto, optimizer, device):
    layer, target = square(device)
    found = minimized(layer, toward(target, layer), Projection(onto), optimizer=optimizer)
    assert_close(found, onto.project(target), rtol=0, atol=0.03 if optimizer is muon else 0.01)


def test_a_box_has_exact_zeros_under_an_optimizer_that_mixes_entries():
    layer, target = square()
    found = minimized(layer, toward(target, layer), Projection(NonNegative()), optimizer=muon)
    assert torch.equal(found == 0, target < 0)


def test_weights_on_a_simplex_leave_its_center_and_reach_an_exact_zero():
    def run(last, **options):
        layer = nn.Linear(3, 1, bias=False)
        layer.weight.data.fill_(1 / 3)
        loss = toward(torch.tensor([1.2, 0.6, last]), layer)
        return minimized(layer, loss, Projection(Simplex(), **options))[0].tolist()

    assert run(0.4) == pytest.approx([0.8, 0.2, 0], abs=1e-4)
    assert run(0.3)[2] == 0
    assert run(0.4, tangent=False)[0] < 0.6


def test_orthogonal_weights_find_the_principal_components():
    x = torch.randn(500, 10) @ torch.randn(10, 10)
    layer = nn.Linear(10, 2, bias=False)
    minimized(layer, lambda: -layer(x).square().sum(), Projection(Orthogonal()))
    best = (scipy.linalg.svdvals(x)[:2] ** 2).sum()
    assert layer(x).square().sum().item() == pytest.approx(best, rel=1e-4)


@pytest.mark.parametrize("onto", [Ball(0.5), Ball(1.0, p=1), Simplex(), Orthogonal()], ids=repr)
def test_a_set_that_is_scaled_and_moved(onto):
    layer, target = square()
    first = layer.weight.detach().clone()
    scale = first.norm(onto.relative_norm, 1, True) if onto.axes == 1 else first.svd().S[0]
    limit = Projection(onto, relative=True, center=None if onto.axes == 2 else "initial")
    origin = 0 if onto.axes == 2 else first
    expected = origin + scale * onto.project((target - origin) / scale)
    assert_close(minimized(layer, toward(target, layer), limit), expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("onto", [Ball(0.5), Simplex(), Orthogonal()], ids=repr)
def test_an_optimizer_that_maximizes_and_adds_weight_decay(onto):
    """‖w − t‖² + ‖w‖² is least at the projection of t / 2."""
    layer, target = square()
    optimizer, loss = partial(ADAM, maximize=True, weight_decay=2), toward(target, layer)
    found = minimized(layer, lambda: -loss(), Projection(onto), optimizer=optimizer)
    assert_close(found, onto.project(target / 2), rtol=0, atol=0.01)


@pytest.mark.parametrize("onto", [Ball(0.5), Ball(1.0, p=1), SpectralBall(0.8)], ids=repr)
def test_half_precision(onto):
    layer, target = square()
    loss = toward(target, layer.bfloat16())
    found = minimized(layer, loss, Projection(onto))
    assert_close(found.float(), onto.project(target), rtol=0, atol=0.08)
    assert not onto.violation(found.double()).any()


@pytest.mark.parametrize("make", [NormBudget, lambda r, per: Projection(Ball(r), per=per)])
@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs(make, line_search):
    x, y, layer = regression()
    optimizer = torch.optim.LBFGS(layer.double().parameters(), line_search_fn=line_search)
    make(1.0, per="global").attach(layer, optimizer, steps=10)

    def closure():
        optimizer.zero_grad()
        (loss := (layer(x.double()) - y).square().sum() / len(x)).backward()
        return loss

    for _ in range(10):
        optimizer.step(closure)
    assert_close(layer.weight.float(), ridge(x, y, 1)[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("is_budget", [False, True])
def test_two_optimizers_share_one_global_limit(p, is_budget):
    layers, target = nn.ModuleList(nn.Linear(5, 1, False) for _ in range(2)), torch.randn(2, 5)
    target[0] *= 2
    limit = NormBudget(2.0, p=p) if is_budget else Projection(Ball(2.0, p), per="global")
    found = minimized(
        layers,
        lambda: toward(target[0], layers[0])() + toward(target[1], layers[1])(),
        limit,
        optimizer=lambda both: [ADAM([next(both)], lr=0.02), ADAM([next(both)])],
        steps=1000,
    )
    assert_close(found.flatten(), Ball(2.0, p).project(target.flatten()), rtol=0, atol=0.02)


def test_a_layers_gain():
    layer, target = square()
    found = minimized(layer, toward(target, layer), Lipschitz(0.8))
    assert_close(found, SpectralBall(0.8).project(target), rtol=0, atol=0.015)


class ZeroSum(ConstraintSet):
    def project(self, x):
        return x - x.mean(-1, keepdim=True)


class SaysItIsConvex(ZeroSum):
    is_convex_or_smooth = True


class InPlace(ConstraintSet):
    is_convex_or_smooth = True

    def project(self, x):
        return x.sub_(x.mean(-1, keepdim=True))


class TwiceOrthogonal(Orthogonal):
    is_convex_or_smooth = True

    def project(self, x):
        return 2 * super().project(x)


@pytest.mark.parametrize(
    ("onto", "tangent", "is_found"),
    [
        (ZeroSum(), None, False),
        (ZeroSum(), True, True),
        (SaysItIsConvex(), None, True),
        (InPlace(), None, True),
        (TwiceOrthogonal(), None, True),
    ],
)
def test_a_users_own_set(onto, tangent, is_found):
    layer, target = square()
    found = minimized(layer, toward(target, layer), Projection(onto, tangent=tangent))
    assert ((found - onto.project(target)).abs().max() < 0.01) == is_found


@pytest.mark.parametrize(
    "onto", [Box(-0.2, 0.3), NonNegative(), Sparse(2), Ball(50.0), SpectralBall(50.0)], ids=repr
)
def test_the_default_is_projection_alone_where_nothing_else_would_help(onto):
    def run(**options):
        torch.manual_seed(0)
        layer, target = square()
        optimizer, limit = partial(ADAM, weight_decay=0.1), Projection(onto, **options)
        return minimized(layer, toward(target, layer), limit, optimizer=optimizer, steps=20)

    assert torch.equal(run(), run(tangent=False))


def test_max_norm_is_renorm_bit_for_bit():
    def run(by_hand):
        torch.manual_seed(0)
        layer, target = square()

        def optimizer(parameters):
            made = ADAM(parameters)
            made.register_step_post_hook(lambda *_: layer.weight.data.renorm_(2, 0, 1.4))
            return made

        limits, make = ([], optimizer) if by_hand else ([MaxNorm(1.4)], ADAM)
        return minimized(layer, toward(target, layer), *limits, optimizer=make, steps=40)

    assert torch.equal(run(True), run(False))
    assert run(False).norm(dim=1).max() > 1.399


@pytest.mark.parametrize("onto", [Ball(0.5), Simplex(), Orthogonal(), SpectralBall(0.5)], ids=repr)
def test_a_gradient_that_is_not_finite_stays_so_for_a_scaler_to_see(onto):
    layer, _ = square()
    optimizer = torch.optim.SGD(layer.parameters(), 0)
    driver = constrain(layer, optimizer, onto)._driver
    layer.weight.grad = -layer.weight.detach().clone()
    layer.weight.grad[1, 2] = math.inf
    driver.prepare(optimizer)
    assert not layer.weight.grad.isfinite().all()


def test_bounds_for_each_input_give_bounded_least_squares():
    x, layer = torch.randn(50, 3), nn.Linear(3, 2, bias=False)
    y, low, high = x @ -torch.ones(3, 2), [-math.inf, 0, -0.5], math.inf
    found = minimized(layer, lambda: (layer(x) - y).square().mean(), Projection(Box(low, high)))
    best = lsq_linear(x.double().numpy(), y[:, 0].double().numpy(), (low, high)).x
    assert found.numpy() == pytest.approx(np.stack([best, best]), abs=1e-3)


class OnAGrid(Box):
    def project(self, x):
        return (10 * super().project(x)).round() / 10


def test_a_subclass_with_its_own_projection_is_not_taken_to_be_convex():
    layer, target = square()
    optimizer = partial(torch.optim.SGD, lr=0.5)
    found = minimized(layer, toward(target, layer), Projection(OnAGrid(-1, 1)), optimizer=optimizer)
    assert_close(found, OnAGrid(-1, 1).project(target))


def constant_steps(layer, loss, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("make", "onto"),
    [
        (partial(Projection, SpectralBall(0.3)), SpectralBall(0.3)),
        (partial(Projection, PositiveSemidefinite()), PositiveSemidefinite()),
        (partial(Lipschitz, 0.3), SpectralBall(0.3)),
        (partial(NormBudget, 0.3, p=1, per="unit"), Ball(0.3, 1)),
    ],
)
def test_sgd_converges_at_a_constant_rate(make, onto):
    layer, target = square()
    optimizer = torch.optim.SGD(layer.parameters(), 0.3)
    make().attach(layer, optimizer)
    constant_steps(layer, toward(target, layer), optimizer, 100)
    assert_close(layer.weight.detach(), onto.project(target), rtol=0, atol=3e-3)


@pytest.mark.parametrize("make", [partial(NormBudget, 8.0, p=1), partial(Lipschitz, 2.0)])
def test_tightening_a_limit_does_not_throw_the_weights_about(make):
    layer, target, limit = nn.Linear(20, 1, bias=False), 3 * torch.randn(1, 20), make()
    optimizer = torch.optim.SGD(layer.parameters(), 1e-3, momentum=0.9)
    limit.attach(layer, optimizer)
    constant_steps(layer, toward(target, layer), optimizer, 100)
    limit.max_value /= 4
    raw = 2 * (layer.weight.detach() - target)
    constant_steps(layer, toward(target, layer), optimizer, 1)
    assert layer.weight.grad.norm() <= 2 * raw.norm()
    assert torch.cosine_similarity(layer.weight, target) > 0.5


@pytest.mark.parametrize("make", [partial(NormBudget, 1.0, p=1), partial(Projection, Simplex())])
def test_no_entry_is_zeroed_at_a_learning_rate_of_zero(make):
    layer = nn.Linear(51, 1, bias=False)
    layer.weight.data = torch.tensor([[0.9] + [0.002] * 50])
    optimizer, before = torch.optim.Adam(layer.parameters(), 0), layer.weight.detach().clone()
    make().attach(layer, optimizer)
    constant_steps(layer, lambda: (layer(torch.randn(8, 51)) - 5).square().mean(), optimizer, 50)
    assert_close(layer.weight.detach(), before)
