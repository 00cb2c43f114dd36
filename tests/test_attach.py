"""The callbacks with no Trainer."""

import copy

import pytest
import torch
from lightning.fabric import Fabric
from torch.testing import assert_close

from tests.training import KINDS, Reference, Regression, batches, repeated, sgd
from torch_normnets.callbacks import MaxNorm, NormBudget, NormPenalty, ParameterNormMonitor


def train(model, optimizer, data, backward=torch.Tensor.backward):
    for batch in data:
        optimizer.zero_grad()
        backward(model.training_step(batch, 0))
        optimizer.step()


@pytest.mark.parametrize("name", [name for name in KINDS if name != "DualAscent-auto"])
@pytest.mark.parametrize("in_fabric", [False, True])
def test_a_plain_loop_and_fabric_equal_a_hand_written_one(name, in_fabric):
    kind = KINDS[name]()
    model, callback = Regression(kind.constraint()), kind.callback()
    wrapped, optimizer, backward = model, model.configure_optimizers(), torch.Tensor.backward
    if in_fabric:
        fabric = Fabric(accelerator="cpu")
        (wrapped, optimizer), backward = fabric.setup(model, optimizer), fabric.backward
    with callback.attach(wrapped, optimizer, steps=14):
        train(wrapped, optimizer, [*batches()] * 2, backward)
    Reference(kind).run(batches(), 2).check(model, callback)


@pytest.mark.parametrize("name", ["NormPenalty", "NormBudget", "NormBudget-auto", "DualAscent"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_in_a_plain_loop(name, fused, device):
    kind, scaler = KINDS[name](), torch.amp.GradScaler(device, init_scale=64)
    model, callback = Regression(kind.constraint()).to(device), kind.callback()
    optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=0.1, fused=fused)
    callback.attach(model, optimizer, steps=7)
    for number, batch in enumerate(batches()):
        optimizer.zero_grad()
        loss = model.training_step([x.to(device) for x in batch], 0)
        scaler.scale(loss * (torch.inf if number == 3 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if number == 3 and model.constraint:
            model.constraint.discard()
    reference = Reference(kind, lambda p: torch.optim.Adam(p, 0.02, eps=0.1))
    reference.run(batches(), skip={3}).check(model.cpu(), callback, 1e-4)


@pytest.mark.parametrize("options", [{"lr": 0.1}, {"per": "unit"}, {"p": 1}])
def test_a_handles_state_resumes_exactly(options):
    def run(steps, state=None):
        model = Regression()
        optimizer = model.configure_optimizers()
        handle = NormBudget(0.4, **options).attach(model, optimizer, steps=100)
        parts = model, optimizer, handle
        for part, saved in zip(parts, state or (), strict=False):
            part.load_state_dict(saved)
        train(model, optimizer, repeated(steps))
        return copy.deepcopy([part.state_dict() for part in parts])

    torch.save(run(6), "state.pt")
    assert_close(run(14, torch.load("state.pt", weights_only=True))[0], run(20)[0], rtol=0, atol=0)


def test_curves_have_no_prefix_and_handles_end_one_at_a_time():
    model = Regression()
    optimizer = model.configure_optimizers()
    callbacks = MaxNorm(0.1), NormPenalty(2.0), ParameterNormMonitor()
    limit, penalty, monitor = (callback.attach(model, optimizer) for callback in callbacks)
    assert limit.curves()["norm_max/first.weight"] == pytest.approx(0.1)
    assert penalty.curves()["penalty"] == pytest.approx(2 * 8 * 0.1**2, rel=1e-4)
    train(model, optimizer, batches(1))
    assert limit.curves()["violation/last.weight"] > 0
    limit.remove(), penalty.remove()
    train(model, optimizer, batches())
    assert monitor.curves()["norm_max/last.weight"] > 0.2
    monitor.remove()
    assert not optimizer._optimizer_step_post_hooks


def test_a_callback_is_attached_once_at_a_time():
    model, budget = Regression(), NormBudget(1.0)
    optimizers = [sgd(layer.parameters()) for layer in (model.first, model.last)]
    with budget.attach(model, optimizers), pytest.raises(RuntimeError, match="in one list"):
        budget.attach(model, optimizers[0])
    budget.attach(model, optimizers)
