"""Each set against an independent solver."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.spatial import transform
from torch.testing import assert_close

from torch_normnets.constraints import (
    Ball,
    Box,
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

SIGNS = np.array(np.meshgrid(*[[-1, 1]] * 4)).reshape(4, -1).T

# Each set, with its definition as scipy's constraints: functions that are >= 0, or = 0.
VECTOR_SETS = [
    (Ball(0.7), {"ineq": lambda v: 0.49 - v @ v}),
    (Ball(0.7, p=1), {"ineq": lambda v: 0.7 - SIGNS @ v}),
    (Ball(0.7, p=math.inf), {"ineq": lambda v: np.r_[0.7 - v, 0.7 + v]}),
    (Sphere(2.0), {"eq": lambda v: v @ v - 4}),
    (Shell(1.0, 2.0), {"ineq": lambda v: np.r_[v @ v - 1, 4 - v @ v]}),
    (Box(-0.2, 0.5), {"ineq": lambda v: np.r_[v + 0.2, 0.5 - v]}),
    (NonNegative(), {"ineq": lambda v: v}),
    (Simplex(2.0), {"ineq": lambda v: v, "eq": lambda v: v.sum() - 2}),
]
ALL_SETS = [*(onto for onto, _ in VECTOR_SETS), SpectralBall(1.5), Orthogonal()]
ALL_SETS += [Rotation(), LowRank(2), PositiveSemidefinite(), Sparse(2)]


def nearest(x, definition, start):
    result = minimize(
        lambda v: ((v - x) ** 2).sum() / 2,
        start,
        jac=lambda v: v - x,
        method="SLSQP",
        constraints=[{"type": kind, "fun": fun} for kind, fun in definition.items()],
        options={"ftol": 1e-14, "maxiter": 500},
    )
    return torch.from_numpy(result.x)


@pytest.mark.parametrize(("onto", "definition"), VECTOR_SETS, ids=lambda value: repr(value)[:24])
@given(seed=st.integers(0, 2**31), scale=st.sampled_from([0.1, 1.0, 3.0]))
def test_vector_sets_give_scipys_nearest_point(onto, definition, seed, scale):
    x = np.random.default_rng(seed).normal(0, scale, 4)
    expected, x = nearest(x, definition, x + 0.01), torch.from_numpy(x)
    assert_close(onto.project(x), expected, rtol=0, atol=1e-5)
    assert_close(onto.violation(x), (x - expected).norm(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (3, 3)])
def test_matrix_sets_give_scipys_nearest_point(shape):
    x = 1.5 * torch.randn(shape, dtype=torch.float64)
    assert_close(Orthogonal().project(x), torch.from_numpy(scipy.linalg.polar(x.numpy())[0]))
    flat = x.numpy().ravel()
    inside = {"ineq": lambda v: 1.5 - scipy.linalg.svdvals(v.reshape(shape))}
    ours, theirs = SpectralBall(1.5).project(x), nearest(flat, inside, flat / 10).view(shape)
    assert scipy.linalg.svdvals(x)[0] > 1.5 >= scipy.linalg.svdvals(ours)[0] - 1e-12
    assert_close(ours, theirs, rtol=0, atol=2e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_nearest_rotation_is_scipys_best_alignment(sign):
    x = sign * torch.randn(3, 3, dtype=torch.float64)  # one of the two signs is a reflection
    best = transform.Rotation.align_vectors(x.T.numpy(), np.eye(3))[0].as_matrix()
    assert_close(Rotation().project(x), torch.from_numpy(best))


@pytest.mark.parametrize(
    ("onto", "product"),
    [(LowRank(2), lambda a, b: a[:, :2] @ b[:2]), (PositiveSemidefinite(), lambda a, _: a @ a.T)],
)
def test_cones_of_matrices_give_the_best_product_of_factors(onto, product):
    x, start = (
        np.random.default_rng(0).normal(size=(4, 4)),
        np.random.default_rng(1).normal(size=32),
    )
    best = minimize(lambda v: ((product(*v.reshape(2, 4, 4)) - x) ** 2).sum(), start, tol=1e-9).x
    expected = torch.from_numpy(product(*best.reshape(2, 4, 4)))
    assert_close(onto.project(torch.from_numpy(x)), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("k", [1, 3, 9])
def test_sparse_gives_the_best_of_all_supports(k):
    x, masks = torch.randn(6), torch.tensor([*itertools.product([0, 1], repeat=6)])
    candidates = x * masks[masks.sum(1) <= k]
    assert torch.equal(Sparse(k).project(x), candidates[(candidates - x).norm(dim=1).argmin()])


@pytest.mark.parametrize("shape", [(40, 25), (25, 40)])
@pytest.mark.parametrize("ratio", [0.999, 1.001])
def test_a_matrix_inside_the_spectral_ball_needs_no_svd(shape, ratio):
    x = torch.randn(shape)
    radius = float(scipy.linalg.svdvals(x)[0]) / ratio
    with mock.patch("torch.linalg.svd", wraps=torch.linalg.svd) as svd:
        projected = SpectralBall(radius).project(x)
    assert svd.called == (ratio > 1) != torch.equal(projected, x)


@pytest.mark.parametrize("onto", ALL_SETS, ids=repr)
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0, 1e6])
def test_projection_is_idempotent_batched_and_leaves_its_input(onto, scale, device):
    x = scale * torch.randn(2, 3, 3 if onto.is_square else 5, device=device)
    before, once = x.clone(), onto.project(x)
    assert torch.equal(x, before)
    rounding = 1e-5 * (max(1, scale) if onto.relative_norm is None else 1)  # a cone has no size
    assert_close(onto.project(once), once, rtol=1.3e-6, atol=rounding)
    assert_close(onto.project(x[1]), once[1], rtol=1.3e-6, atol=rounding)
    assert onto.violation(once).max() < rounding
    assert onto.violation(x).shape == ((2,) if onto.axes == 2 else (2, 3))


@pytest.mark.parametrize("onto", [Ball(9.0), Ball(30.0, 1), Shell(0.1, 9.0), SpectralBall(20.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_points_inside_are_kept_bit_for_bit(onto, dtype):
    x = torch.randn(20, 8).to(dtype)
    assert torch.equal(onto.project(x), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize(
    "onto",
    [
        Ball(0.3),
        Ball(0.3, 1),
        Ball(0.01, math.inf),
        Box(-0.01, 0.3),
        Shell(2, 3),
        SpectralBall(1.0),
    ],
    ids=repr,
)
def test_half_precision_lands_inside_and_nearby(onto, size, dtype):
    x = torch.randn(500, size).to(dtype)
    projected = onto.project(x)
    assert projected.dtype == dtype
    assert onto.violation(projected.double()).max() == 0
    assert_close(projected.double(), onto.project(x.double()), rtol=0.02, atol=2e-3)


def test_long_vectors_are_measured_exactly():
    x = torch.rand(1, 5_000_000)
    assert Ball(1.0).project(x).double().norm().item() == pytest.approx(1, rel=1e-6)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda value=value: Ball(value) for value in (0, -1.0, math.nan, math.inf)),
        lambda: Ball(1.0, p=3),
        lambda: Sphere(0),
        lambda: Shell(2, 1),
        lambda: Box(1, 0),
        lambda: Box(math.nan, 0),
        lambda: Simplex(-1),
        lambda: SpectralBall(math.nan),
        lambda: LowRank(0),
        lambda: Sparse(0),
        lambda: Rotation().project(torch.ones(2, 3)),
        lambda: PositiveSemidefinite().project(torch.ones(2, 3)),
        lambda: Orthogonal().project(torch.ones(3)),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError, match=r"must be|above|needs|axes"):
        make()


@pytest.mark.parametrize(
    ("low", "high"),
    [([0, 2], [1, 1]), ([0, 0], [1, 1, 1]), ([[0], [0, 0]], 1), ("a", 1), (None, 1)],
)
def test_bad_bounds(low, high):
    with pytest.raises(ValueError, match="Box needs numbers"):
        Box(low, high)


@pytest.mark.parametrize("shape", [(60, 60), (20, 90), (3, 90, 20)])
@pytest.mark.parametrize("distance", [0, 1e-3, 0.2, 0.7, 3])
def test_a_matrix_near_an_orthogonal_one_needs_no_svd(shape, distance):
    start = Orthogonal().project(torch.randn(shape))
    change = torch.randn(*shape[:-1], 1) * torch.randn(*shape[:-2], 1, shape[-1])
    x = start + distance * change / torch.linalg.matrix_norm(change, keepdim=True)
    with mock.patch("torch.linalg.svd", wraps=torch.linalg.svd) as svd:
        found = Orthogonal().project(x)
    assert distance > 0.2 or not svd.called
    for ours, matrix in zip(found.view(-1, *shape[-2:]), x.view(-1, *shape[-2:]), strict=True):
        assert ours.numpy() == pytest.approx(scipy.linalg.polar(matrix.double())[0], abs=1e-5)


def test_a_reflection_is_not_taken_for_a_rotation():
    found = Rotation().project(torch.diag(torch.tensor([1.0, 1.0, -0.99])))
    assert_close(found, torch.eye(3))
