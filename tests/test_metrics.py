import pytest
import torch

from torch_normnets.diagnostics import Distortion, RelativeError, TriangleViolations


def test_uneven_batches_give_the_value_of_the_whole():
    preds, target = torch.rand(2, 50) + 0.1
    ratios = (preds / target).tolist()
    expected = {
        RelativeError(): sum(abs(ratio - 1) for ratio in ratios) / 50,
        Distortion(): max(ratios) / min(ratios),
    }
    for metric, value in expected.items():
        for rows in torch.arange(50).split([3, 0, 47]):
            metric.update(preds[rows], target[rows])
        metric.update(torch.tensor([5.0, torch.inf]), torch.tensor([0.0, torch.inf]))
        assert metric.compute().item() == pytest.approx(value, rel=1e-5)


def test_triangles_on_a_line():
    x, y, z = torch.randn(3, 1000)
    assert TriangleViolations()((y - x).abs(), (z - y).abs(), (z - x).abs()) == 0
    between = ((y - x) * (z - y) > 0).float().mean()  # squares break exactly these
    squared = TriangleViolations(tolerance=0)((y - x) ** 2, (z - y) ** 2, (z - x) ** 2)
    assert squared == pytest.approx(between)


def test_nan_is_never_hidden():
    one, nan = torch.ones(1), torch.full((1,), torch.nan)
    assert RelativeError()(nan, one).isnan()
    assert Distortion()(nan, one).isnan()
    assert TriangleViolations()(one, one, nan) == 1


def test_shapes_must_agree():
    with pytest.raises(ValueError, match=r"\[3, 1\] and \[3\]"):
        RelativeError()(torch.ones(3, 1), torch.ones(3))
