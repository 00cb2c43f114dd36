"""The callbacks on other people's models, with each unit found through autograd."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks.architectures import build
from tests.training import trainer
from torch_normnets.callbacks import MaxNorm, NormBudget


def first_unit(layer, name):
    """Which entries of a weight feed the layer's first output."""
    weight = getattr(layer, name)
    if isinstance(layer, (nn.LSTM, nn.Embedding)):  # torch documents these as one row for each
        return (torch.arange(len(weight)) == 0)[:, None].expand_as(weight)
    if isinstance(layer, nn.Conv2d):
        output = layer(torch.ones(1, layer.in_channels, 16, 16))[0, 0].sum()
    else:
        output = layer(torch.ones(1, getattr(layer, "nx", None) or layer.in_features))[0, 0]
    return torch.autograd.grad(output, weight)[0] != 0


@pytest.mark.parametrize("name", ["GPT-2", "ResNet", "LSTM"])
def test_every_matrix_is_limited_along_the_right_axis_and_counted_once(name):
    task, batch = build(name, tiny=True)
    budget = NormBudget(1e-3, per="tensor")
    trainer(MaxNorm(1e-3), budget, max_epochs=1).fit(task, iter([batch]))
    for layer in task.modules():
        for attribute, weight in layer.named_parameters(recurse=False):
            if weight.ndim > 1:
                unit = weight[first_unit(layer, attribute)]
                assert unit.norm().item() == pytest.approx(1e-3, rel=1e-4)
                assert_close(weight.norm(), 1e-3 * torch.tensor(weight.numel() / len(unit)).sqrt())
            elif attribute == "weight":  # a normalisation layer
                assert weight.min() > 0.9
    assert len(budget.multiplier) == sum(weight.ndim > 1 for weight in task.parameters())
