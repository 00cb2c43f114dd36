import math

import numpy as np
import pytest
import torch

from benchmarks.tables import fitted, nearest_quasimetric, noisy_table
from examples.road_distances import one_way_grid
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.tasks import GraphDistance, fit_distances

TOWN = GraphDataModule(one_way_grid(20))


@pytest.mark.parametrize("unit", [1e-5, 1e5])
def test_a_small_table_gets_the_least_squares_repair(unit):
    costs = np.random.default_rng(0).random((9, 9)) * (1 - np.eye(9))
    exact, found = nearest_quasimetric(costs), fitted(costs * unit, steps=500) / unit
    assert np.square(found - costs).sum() == pytest.approx(np.square(exact - costs).sum(), rel=0.02)
    assert (found[:, None] <= found[:, :, None] + found[None] + 1e-5).all()


def test_a_table_that_needs_no_repair_is_left_alone():
    true = noisy_table(TOWN, 12, 0)[0]
    assert fitted(true, steps=50) == pytest.approx(true, rel=1e-4, abs=1e-3)


def test_noise_is_removed_and_gaps_are_filled():
    true, noisy = noisy_table(TOWN, 70, 0)
    seen = np.random.default_rng(0).random(true.shape) < 0.6
    found = fitted(noisy, seen, features=16, steps=250)
    noise = np.linalg.norm(noisy - true) / np.linalg.norm(true)
    for where, left in ((seen, 0.6), (~seen, 0.7)):
        assert np.linalg.norm((found - true)[where]) < left * noise * np.linalg.norm(true[where])


@pytest.mark.parametrize("loss", ["squared", "relative"])
def test_repeated_observations_give_their_mean(loss):
    model = fit_distances(list("aaab"), list("bbba"), [1, 2, 6, 5], loss=loss, steps=100)
    assert model.distance(["a", "b"], ["b", "a"]).tolist() == pytest.approx([3, 5], rel=0.01)


def test_what_no_observation_bounds_is_infinite_and_labels_are_saved():
    columns = ["a", "b", "a"], ["b", 7, 7], [1, 2, None]
    with pytest.warns(UserWarning, match="directed=False"):
        model = GraphDistance.from_state_dict(fit_distances(*columns, steps=20).state_dict())
    assert model.distance(7, "a") == math.inf
    state = torch.get_rng_state()
    assert fit_distances(*columns, directed=False, steps=20).distance(7, "b") == pytest.approx(
        2, 0.02
    )
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("cost", "message"), [([1, -1], "negative"), ([0, math.nan], "positive"), ([1], "1 items")]
)
def test_bad_observations(cost, message):
    with pytest.raises(ValueError, match=message):
        fit_distances([0, 1], [1, 0], cost)
