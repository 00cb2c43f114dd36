"""Checkpoints that earlier versions wrote load whole, and resume."""

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.stored_state import (
    FOLDER,
    HEADS,
    POINTS,
    anchored_run,
    constrained_run,
    experts_run,
    norm_run,
    outputs,
)
from tests.training import TOO_SHORT_TO_SETTLE, Regression, resuming
from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import ParameterNormMonitor
from torch_normnets.tasks import GraphDistance

pytestmark = TOO_SHORT_TO_SETTLE


def load(name):
    return torch.load(FOLDER / name, weights_only=True)


def test_heads():
    for name, (state, expected) in load("heads.pt").items():
        head = HEADS[name]()
        head.load_state_dict(state)
        assert_close(outputs(name, head), expected, rtol=1e-5, atol=1e-5, msg=name)


@pytest.mark.parametrize(
    ("name", "lr"), [("fixed_rate", 0.05), ("automatic", "auto"), ("automatic_2", "auto")]
)
def test_multipliers(name, lr):
    expected, resume = load(f"{name}.pt"), resuming(FOLDER / f"{name}.ckpt")
    assert_close(constrained_run(lr, 1, **resume)[1], expected["saved"], rtol=0, atol=0)
    if lr != "auto":  # the files hold where the automatic rules of their day went next
        assert_close(constrained_run(lr, 2, **resume)[1], expected["resumed"], rtol=1e-3, atol=1e-5)


def test_format_2_resumes_near_to_where_it_did():
    resumed = constrained_run("auto", 2, **resuming(FOLDER / "automatic_2.ckpt"))[1]
    expected = load("automatic_2.pt")["resumed"]  # under the budget's rule of that day
    assert_close(resumed["weight"], expected["weight"], rtol=0, atol=0.02)
    assert_close(resumed["multipliers"][2], expected["multipliers"][2], rtol=0.05, atol=0)


def test_experts_share_what_was_saved_for_them_all():
    saved = load("experts_2.ckpt")["callbacks"].values()
    _, model, callbacks = experts_run(2, **resuming(FOLDER / "experts_2.ckpt"))
    pooled, sparse, gain = saved
    assert callbacks[0].multiplier.tolist() == [pytest.approx(pooled["groups"]["value"].item())] * 3
    assert callbacks[1].multiplier.item() == pytest.approx(sparse["groups"]["value"].item())
    assert min(callbacks[0].multiplier.min(), callbacks[1].multiplier) > 0

    _, model, callbacks = experts_run(4, **resuming(FOLDER / "experts_2.ckpt"))
    each = pooled["first_norms"]["experts.weight"].expand(3) / 3**0.5
    assert_close(torch.linalg.matrix_norm(model.experts.weight), 0.9 * each)
    first_gains = callbacks[2].state_dict()["first_norms"]["experts.weight"]
    assert_close(first_gains, gain["first_norms"]["experts.weight"].expand(3))
    assert model.first.weight.abs().sum().item() == pytest.approx(6)

    monitor = ParameterNormMonitor(params="experts", per="tensor")
    monitor.rule.load_state_dict({"first_norms": pooled["first_norms"]})
    monitor.attach(model, model.configure_optimizers())
    assert_close(monitor.rule.first["experts.weight"], each)


@pytest.mark.parametrize("name", ["fixed_rate", "automatic", "automatic_2"])
@pytest.mark.parametrize("lr", [1e-3, "auto"])
def test_multipliers_carry_on_under_either_rule(name, lr):
    resume = resuming(FOLDER / f"{name}.ckpt")
    found = constrained_run(lr, 2, max_steps=8, **resume)[1]["multipliers"]
    pairs = [*zip(found, load(f"{name}.pt")["saved"]["multipliers"], strict=True)]
    if lr == "auto":  # the global budget holds every unit well within the other, which lets go
        assert not pairs.pop(1)[0].any()
    for now, before in pairs:
        assert 0.7 * before.sum() <= now.sum() <= 2 * before.sum() + 0.2  # it may push on


def test_starting_weights_and_norms():
    resumed = anchored_run(2, **resuming(FOLDER / "anchored.ckpt"))[1]
    expected = load("anchored.pt")  # under the rules of that day
    assert_close(resumed["first_norms"], expected["first_norms"], rtol=0, atol=0)
    assert_close(resumed["weights"], expected["weights"], rtol=0, atol=0.03)


def test_the_keys_are_those_that_a_distributed_checkpoint_of_format_1_has():
    keys = {key for key in load("automatic.ckpt")["state_dict"] if key.startswith("constraint.")}
    now = LagrangeConstraint(max_value=1).state_dict(prefix="constraint.")
    assert set(now) == keys | {"constraint.dual.effort"}  # it came after the file, before release


def test_weights_from_before_the_constraint_load_and_a_damaged_multiplier_does_not():
    model = Regression(LagrangeConstraint(max_value=1, init=3))
    model.load_state_dict(Regression().state_dict())
    assert model.constraint.multiplier == 3
    state = model.state_dict()
    with pytest.raises(RuntimeError, match="not finite"):
        model.load_state_dict(state | {"constraint.dual.value": torch.tensor(torch.nan)})
    del state["constraint.dual.effort"]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.load_state_dict(state)


def test_from_pretrained_with_and_without_a_saved_multiplier():
    class Constrained(transformers.GPT2Model):
        def __init__(self, config):
            super().__init__(config)
            self.kl = LagrangeConstraint(max_value=[1, 2], init=3)
            self.post_init()

    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=9, n_positions=4)
    transformers.GPT2Model(config).save_pretrained("plain")
    model = Constrained.from_pretrained("plain")
    assert model.kl.multiplier.tolist() == [3, 3]
    model.kl(torch.tensor([5.0, 0.0]))
    model.kl.step()
    model.save_pretrained("constrained")
    loaded = Constrained.from_pretrained("constrained")
    assert_close(loaded.kl.state_dict(), model.kl.state_dict())
    assert not [*loaded.kl.parameters()]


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
