"""Whatever moves the weights, those that are validated, saved and returned are in their set."""

import importlib.util
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close

from tests.training import KINDS, TOO_SHORT_TO_SETTLE, Reference, Regression, batches, sgd, trainer
from torch_normnets import constrain
from torch_normnets.callbacks import MaxNorm, NormBudget, NormPenalty, Projection
from torch_normnets.constraints import Ball, Box, NonNegative, Simplex, Sphere

pytestmark = TOO_SHORT_TO_SETTLE


def lengths(model):
    return torch.cat([model.first.weight.norm(dim=1), model.last.weight.norm(dim=1)]).detach()


class Watched(Regression):
    """Keeps the lengths of its units at each forward pass, in training and in validation."""

    seen = ()

    def parts(self, batch):
        self.seen += (lengths(self),)
        return super().parts(batch)

    def validation_step(self, batch, batch_idx):
        self.parts(batch)


def timms_lookahead(parameters):
    """Its own file, since importing timm needs torchvision."""
    if (found := importlib.util.find_spec("timm")) is None:
        pytest.skip("needs timm")
    spec = importlib.util.spec_from_file_location(
        "lookahead", Path(found.origin).parent / "optim/lookahead.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Lookahead(sgd(parameters), k=2)


def other_lookahead(parameters):
    return pytest.importorskip("pytorch_optimizer").Lookahead(sgd(parameters), k=2)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("lookahead", [timms_lookahead, other_lookahead])
def test_lookahead_equals_a_hand_written_loop(name, lookahead):
    kind = KINDS[name]()
    model, callback = Regression(kind.constraint(), lookahead), kind.callback()
    trainer(callback, max_epochs=2).fit(model, batches())
    Reference(kind, lookahead).run(batches(), 2).check(model, callback)


def test_lookahead_under_a_scheduler_in_a_plain_loop():
    model = Regression()
    optimizer = timms_lookahead(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    constrain(model, optimizer, Sphere(1.0))
    for batch in batches():
        model.training_step(batch, 0).backward()
        optimizer.step()
        schedule.step()
        assert_close(lengths(model), torch.ones(8))


class Manual(Watched):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def backward_on(self, batch):
        self.manual_backward(super().training_step(batch, 0))


class SharpnessAware(Manual):
    def training_step(self, batch, batch_idx):
        self.backward_on(batch)
        self.optimizers().first_step(zero_grad=True)
        self.backward_on(batch)
        self.seen = self.seen[:-1]  # that pass was at perturbed weights
        self.optimizers().second_step(zero_grad=True)

    def configure_optimizers(self):
        return pytest.importorskip("pytorch_optimizer").SAM(
            self.parameters(), torch.optim.SGD, lr=0.1
        )


class ByHand(Manual):
    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.backward_on(batch)
        for parameter in self.parameters():
            parameter.data -= 0.1 * parameter.grad


@pytest.mark.parametrize("module", [SharpnessAware, ByHand])
def test_a_limit_holds_when_the_optimizers_own_step_is_never_called(module):
    model = module()
    trainer(MaxNorm(0.1), max_epochs=2).fit(model, batches())
    assert torch.stack([*model.seen, lengths(model)]).max() < 0.10001


def test_a_penalty_and_a_multiplier_act_under_sam():
    free, kind = SharpnessAware(), KINDS["DualAscent"]()
    limited = SharpnessAware(kind.constraint())
    trainer(max_epochs=2).fit(free, batches())
    trainer(NormPenalty(0.5), kind.callback(), max_epochs=2).fit(limited, batches())
    assert lengths(limited).norm() < 0.6 * lengths(free).norm()
    assert limited.constraint.multiplier > 0


@pytest.mark.parametrize("name", ["NormPenalty", "NormBudget", "NormBudget-auto", "DualAscent"])
def test_what_needs_a_step_stops_within_a_few_batches_without_one(name):
    kind = KINDS[name]()
    model = ByHand(kind.constraint())
    with pytest.raises(RuntimeError, match="no optimizer steps"):
        trainer(kind.callback(), max_epochs=1).fit(model, batches())
    assert len(model.seen) <= 4


@pytest.mark.parametrize("callback", [MaxNorm(0.5), NormBudget(1.0)])
@pytest.mark.parametrize("is_wrapper", [False, True])
def test_schedule_free_optimizers_are_refused(callback, is_wrapper):
    package = pytest.importorskip("schedulefree")
    make = (
        (lambda p: package.ScheduleFreeWrapper(sgd(p))) if is_wrapper else package.AdamWScheduleFree
    )
    model = Regression()
    with pytest.raises(ValueError, match=r"cannot work with .*ScheduleFree"):
        callback.attach(model, make(model.parameters()))
    if not is_wrapper:
        with pytest.raises(ValueError, match="cannot work with"):
            trainer(callback).fit(Regression(optimizer=make), batches())


class Meddler(Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda _, model, *args: model.first.weight.data.mul_(3))


@pytest.mark.parametrize("make", [partial(MaxNorm, 0.5), partial(NormBudget, 0.6, per="unit")])
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("by_model", [False, True])
@pytest.mark.parametrize(
    "hook", ["on_train_batch_end", "on_validation_start", "on_train_epoch_end", "on_train_end"]
)
def test_weights_that_another_hook_has_moved(make, weights_only, by_model, hook, tmp_path):
    hooks = {hook: lambda self, *_: self.first.weight.data.mul_(3)} if by_model else {}
    model, callback = type("Meddling", (Watched,), hooks)(), make()
    validated = []
    model.validation_step = lambda *_: validated.append(lengths(model))
    saver = ModelCheckpoint(tmp_path, save_weights_only=weights_only, save_top_k=-1)
    others = [] if by_model else [Meddler(hook)]
    trainer(callback, saver, *others, max_epochs=2, enable_checkpointing=True).fit(
        model, batches(), batches(1)
    )
    saved = [
        torch.load(path, weights_only=True)["state_dict"]["first.weight"]
        for path in tmp_path.glob("*.ckpt")
    ]
    found = [*validated, *(weight.norm(dim=1) for weight in saved), lengths(model)]
    assert len(found) == 5
    assert torch.cat(found).max() < callback.max_value * 1.00001


def test_weights_are_in_the_set_before_the_first_forward_pass():
    class Mixture(Regression):
        def parts(self, batch):
            return (self.first.weight + 1e-9).sqrt().sum(), None

        validation_step = Regression.training_step

        def on_validation_batch_end(self, outputs, *_):
            assert outputs.isfinite()

    model = Mixture()
    trainer(Projection(Simplex()), max_epochs=1, num_sanity_val_steps=1).fit(
        model, batches(2), batches(1)
    )
    assert model.first.weight.isfinite().all()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [Box(-0.5, 0.5), NonNegative()], ids=repr)
def test_two_sets_on_one_weight_both_hold(other, order):
    model = Regression()
    seen = []
    model.on_train_batch_end = lambda *_: seen.append(model.first.weight.detach().clone())
    both = [Projection(onto, params="first") for onto in (other, Sphere(1.0))]
    trainer(*both[::order], max_epochs=2).fit(model, batches())
    assert other.violation(torch.cat(seen)).max() < 1e-5
    assert Sphere(1.0).violation(torch.cat(seen)).max() < 1e-5


def test_two_sets_with_no_common_point_are_refused_before_training():
    fitter = trainer(Projection(Box(-0.4, 0.4)), Projection(Sphere(1.0)), max_epochs=1)
    with pytest.raises(ValueError, match=r"Box.* and .*Sphere.* limit the same weights"):
        fitter.fit(Regression(), batches())
    assert fitter.global_step == 0


def test_assigned_limits_and_strengths_are_in_force():
    class Scheduled(Watched):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                limit.max_value, projection.onto, penalty.strength = 0.1, Sphere(2.0), 0

    model, limit = Scheduled(), MaxNorm(0.5, params="first")
    projection, penalty = Projection(Sphere(1.0), params="last"), NormPenalty(0.1)
    trainer(limit, projection, penalty, max_epochs=1).fit(model, batches())
    assert_close(model.seen[4], torch.tensor([0.1] * 6 + [2.0] * 2))
    assert penalty.strength == 0
    with pytest.raises(ValueError, match="max_value must be positive"):
        limit.max_value = -1


def test_a_limit_from_configure_callbacks_joins_the_trainers():
    class Configured(Regression):
        def configure_callbacks(self):
            return MaxNorm(0.1, params="first")

    model = Configured()
    trainer(Projection(Sphere(2.0), params="last"), max_epochs=1).fit(model, batches())
    assert_close(lengths(model), torch.tensor([0.1] * 6 + [2.0] * 2))


@pytest.mark.parametrize("per", ["unit", "global"])
@pytest.mark.parametrize("view", [lambda x: x, torch.t])
def test_two_parameters_on_one_storage_are_scaled_once(per, view):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = nn.Parameter(view(model[0].weight.data.mul_(10)))
    MaxNorm(1.0, per=per).attach(model, sgd(model.parameters()))
    assert_close(model[0].weight.norm(dim=1 if per == "unit" else None).min(), torch.tensor(1.0))


def test_parameters_that_share_part_of_their_storage_are_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model[1].weight = nn.Parameter(model[0].weight.data[2:])
    with pytest.raises(ValueError, match="share only some"):
        constrain(model, sgd(model.parameters()), Ball(1.0))


def test_a_sparse_embedding_that_is_loaded_mid_run():
    table = nn.Embedding(50, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(list(table.parameters()))
    constrain(table, optimizer, Ball(0.5))
    for step in range(4):
        if step == 2:
            table.load_state_dict({"weight": torch.ones(50, 4)})
        optimizer.zero_grad()
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
        assert table.weight.norm(dim=1).max() < 0.50001


@pytest.mark.parametrize("make", [MaxNorm, partial(NormBudget, per="unit")])
def test_a_lazy_layer_joins_once_it_has_weights(make):
    model = Regression()
    model.first = nn.LazyLinear(6)
    trainer(make(0.1), max_epochs=2).fit(model, batches())
    assert lengths(model).max() < 0.10001
