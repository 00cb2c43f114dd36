"""Checkpoints that earlier versions wrote load whole, and resume."""

import pytest
import torch
from torch.testing import assert_close

from tests.stored_state import FOLDER, HEADS, POINTS, constrained_run, norm_run, outputs
from tests.training import resuming
from torch_normnets.tasks import GraphDistance


def load(name):
    return torch.load(FOLDER / name, weights_only=True)


def test_heads():
    for name, (state, expected) in load("heads.pt").items():
        head = HEADS[name]()
        head.load_state_dict(state)
        assert_close(outputs(name, head), expected, rtol=1e-5, atol=1e-5, msg=name)


@pytest.mark.parametrize(("name", "lr"), [("fixed_rate", 0.05), ("automatic", "auto")])
def test_multipliers(name, lr):
    expected, resume = load(f"{name}.pt"), resuming(FOLDER / f"{name}.ckpt")
    assert_close(constrained_run(lr, 1, **resume)[1], expected["saved"], rtol=0, atol=0)
    assert_close(constrained_run(lr, 2, **resume)[1], expected["resumed"], rtol=1e-3, atol=1e-5)


def test_the_norm_task():
    task, fitter, data = norm_run()
    task.load_state_dict(load("norm_task.ckpt")["state_dict"])
    assert_close(task(POINTS[..., :2]), load("norm_task.pt"))
    x, target = data.train
    before = (task(x) - target).square().mean()
    fitter.fit(task, data, **resuming(FOLDER / "norm_task.ckpt"))
    assert (task(x) - target).square().mean() < before


def test_the_graph_model():
    state, expected = load("graph.pt")
    assert_close(GraphDistance.from_state_dict(state)(0, torch.arange(16)), expected)
