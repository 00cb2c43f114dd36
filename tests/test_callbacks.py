"""Behaviour of the callbacks beyond the Trainer matrix."""

import math
import sys
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.testing import assert_close

import torch_normnets as tn
from tests.test_docs import ROOT, blocks
from tests.training import (
    QUIET,
    TOO_SHORT_TO_SETTLE,
    Recorder,
    Regression,
    batches,
    repeated,
    toggled,
    trainer,
)
from torch_normnets import callbacks
from torch_normnets.callbacks import (
    MaxNorm,
    NormBudget,
    NormPenalty,
    ParameterNormMonitor,
    Projection,
)
from torch_normnets.constraints import Box, Sphere

pytestmark = TOO_SHORT_TO_SETTLE

ADAM = partial(torch.optim.Adam, lr=0.01)


def test_two_limits_hold_after_every_step():
    class Checked(Regression):
        def on_train_batch_end(self, *_):
            layers = self.first, self.last
            self.seen.append([layer.weight.norm(dim=1).max().item() for layer in layers])

    model, logger = Checked(), Recorder()
    model.seen = []
    limits = MaxNorm(1.0, params="first.*"), MaxNorm(0.25, params="last.*")
    trainer(*limits, max_epochs=8, logger=logger, log_every_n_steps=10).fit(model, batches())
    assert_close(torch.tensor(model.seen).amax(0), torch.tensor([1.0, 0.25]))
    assert logger.last("MaxNorm_2/norm_max/last.weight") == pytest.approx(0.25)
    steps = [step for step, _ in logger.curves["MaxNorm/at_limit/first.weight"]]
    assert steps == [9, 19, 29, 39, 49, 56]


def test_only_the_critic_is_boxed():
    class GAN(LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.generator, self.critic = nn.Linear(5, 2), nn.Linear(2, 1)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                with toggled(self, optimizer):
                    optimizer.zero_grad()
                    gap = self.critic(batch[1]) - self.critic(self.generator(batch[0]))
                    self.manual_backward(sign * gap.mean())
                    optimizer.step()
            if self.by_hand:
                self.critic.weight.data.clamp_(-0.01, 0.01)

        def configure_optimizers(self):
            return [ADAM(net.parameters()) for net in (self.generator, self.critic)]

    ours, theirs = GAN(), GAN()
    ours.by_hand, theirs.by_hand = False, True
    theirs.critic.weight.data.clamp_(-0.01, 0.01)
    trainer(Projection(Box(-0.01, 0.01), params="critic.*"), max_epochs=2).fit(ours, batches())
    trainer(max_epochs=2).fit(theirs, batches())
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_two_budgets_keep_their_own_state_and_curves(tmp_path):
    def run(epochs, *extra, **resume):
        budgets = [
            NormBudget(0.5, params=lambda name, _: name == "first.weight"),
            NormBudget(0.5, params=lambda name, _: name == "last.weight"),
        ]
        logger = Recorder()
        options = {"max_epochs": epochs, "logger": logger, "enable_checkpointing": bool(extra)}
        trainer(*budgets, *extra, **options).fit(Regression(), batches(), **resume)
        multipliers = [budget.multiplier.item() for budget in budgets]
        logged = [logger.last(f"{name}/multiplier") for name in ("NormBudget", "NormBudget_2")]
        assert logged == pytest.approx(multipliers)
        return multipliers

    run(1, ModelCheckpoint(tmp_path, "half"))
    first, last = run(2, ckpt_path=tmp_path / "half.ckpt")
    assert [first, last] == run(2)
    assert 0 < first != last


@pytest.mark.parametrize("per", ["unit", "tensor", "global"])
@pytest.mark.parametrize(("p", "power"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_budgets_and_penalties_of_every_shape_match_autograd(per, p, power):
    def omega(model):
        weights = [model.first.weight, model.last.weight]
        flat = [weight.flatten() for weight in weights]
        groups = {"unit": [*weights[0], *weights[1]], "tensor": flat, "global": [torch.cat(flat)]}
        return torch.stack([group.norm(p) ** power for group in groups[per]])

    reference, alpha = Regression(), 0
    optimizer = reference.configure_optimizers()
    for batch in batches():
        optimizer.zero_grad()
        (reference.parts(batch)[0] + ((alpha + 0.01) * omega(reference)).sum()).backward()
        optimizer.step()
        alpha = (alpha + 0.002 * (omega(reference).detach() - 0.55)).relu()

    model, options = Regression(), {"p": p, "power": power, "per": per}
    budget = NormBudget(0.55, lr=0.002, **options)
    trainer(budget, NormPenalty(0.01, **options), max_epochs=1).fit(model, batches())
    assert_close(model.state_dict(), reference.state_dict())
    assert_close(budget.multiplier, alpha.squeeze())


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize(
    ("options", "limit"), [({}, 1.5), ({"per": "tensor", "p": 1}, 2.0), ({"per": "unit"}, 0.3)]
)
def test_the_automatic_rule_meets_the_budget_at_any_loss_scale(options, limit, scale):
    class Scaled(Regression):
        def training_step(self, batch, batch_idx):
            return scale * super().training_step(batch, batch_idx)

    logger, budget = Recorder(), NormBudget(limit, **options)
    model = Scaled(optimizer=partial(torch.optim.Adam, lr=3e-3))
    trainer(budget, max_steps=600, logger=logger).fit(model, repeated(600, 32))
    norms = [points[-1][1] for name, points in logger.curves.items() if "/norm" in name]
    assert norms == pytest.approx([limit] * len(norms), rel=0.01)


@pytest.mark.parametrize(
    "callback",
    [NormBudget(50.0), NormBudget(9.0, per="unit"), MaxNorm(9.0), ParameterNormMonitor()],
)
def test_an_inactive_limit_changes_no_bit(callback):
    models = [Regression(optimizer=ADAM) for _ in range(2)]
    for model, extra in zip(models, ([], [callback]), strict=True):
        model.unused = nn.Linear(2, 2)
        nn.init.eye_(model.unused.weight), nn.init.zeros_(model.unused.bias)
        trainer(*extra, max_epochs=3, logger=Recorder()).fit(model, batches())
    assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    assert models[1].unused.weight.grad is None


def test_multipliers_of_units_survive_unfreezing():
    class Unfreezing(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.first.requires_grad_(batch_idx >= 6)
            self.before = budget.multiplier

    model, budget = Unfreezing(), NormBudget(0.1, per="unit", lr=0.01)
    model.first.requires_grad_(False)
    trainer(budget, max_epochs=1).fit(model, batches())
    violations = torch.cat([model.first.weight.norm(dim=1), model.last.weight.norm(dim=1)]) - 0.1
    assert_close(budget.multiplier, torch.cat([torch.zeros(6), model.before]) + 0.01 * violations)


def test_the_monitor_writes_norms_and_histograms(tmp_path):
    model, logger = Regression(), TensorBoardLogger(tmp_path)
    trainer(ParameterNormMonitor(), max_epochs=1, logger=logger).fit(model, batches())
    events = EventAccumulator(logger.log_dir).Reload()
    (point,) = events.Scalars("ParameterNormMonitor/norm_max/first.weight")
    assert point.value == pytest.approx(model.first.weight.norm(dim=1).max().item())
    (histogram,) = events.Histograms("ParameterNormMonitor/unit_norms/first.weight")
    assert histogram.histogram_value.num == 6


@pytest.mark.parametrize("callback", [MaxNorm, NormBudget])
@pytest.mark.parametrize("limit", [0, -1.0, math.nan])
def test_bad_limits(callback, limit):
    with pytest.raises(ValueError, match="max_value must be"):
        callback(limit)


@pytest.mark.parametrize("callback", [MaxNorm, NormBudget, NormPenalty])
def test_a_selector_that_matches_nothing_stops_the_fit_before_it_starts(callback):
    fitter = trainer(callback(1.0, params="frist.*"), max_epochs=1)
    with pytest.raises(ValueError, match=r'Did you mean "first\.\*"'):
        fitter.fit(Regression(), batches())
    assert fitter.global_step == 0


@pytest.mark.parametrize(
    "callback", [NormBudget(1.0), NormPenalty(1.0), Projection(Sphere(1.0), tangent=True)]
)
def test_dense_gradients_for_a_sparse_embedding_are_refused(callback):
    model = Regression()
    model.table = nn.Embedding(3, 3, sparse=True)
    with pytest.raises(ValueError, match=r"table\.weight has sparse=True"):
        trainer(callback, max_epochs=1).fit(model, batches())


def test_a_budget_refuses_another_models_multipliers():
    budget, other = NormBudget(1.0, per="unit"), Regression()
    trainer(budget, max_epochs=1).fit(Regression(), batches())
    other.first, other.last = nn.Linear(5, 3), nn.Linear(3, 2)
    with pytest.raises(ValueError, match="new NormBudget for each model"):
        trainer(budget, max_epochs=1).fit(other, batches())


class Configurable(Regression):
    def __init__(self, constraint: tn.LagrangeConstraint, head: tn.Distance):
        super().__init__(constraint)
        self.head = head

    def train_dataloader(self):
        return batches()


CONFIG = """
model:
  constraint: {max_value: 0.01, lr: auto}
  head:
    class_path: torch_normnets.ConcaveDistance
    init_args:
      norm: {class_path: torch_normnets.DeepNorm, init_args: {in_features: 2, hidden: [4, 4]}}
trainer:
  max_epochs: 1
  callbacks:
    - class_path: torch_normnets.callbacks.MaxNorm
      init_args: {max_value: 0.25, params: ["last.*"]}
    - class_path: torch_normnets.callbacks.Projection
      init_args:
        onto: {class_path: torch_normnets.constraints.Sphere, init_args: {radius: 2}}
        params: first.weight
        tangent: true
    - class_path: torch_normnets.callbacks.NormPenalty
      init_args: {strength: 1e-4, p: 1}
    - class_path: torch_normnets.callbacks.NormBudget
      init_args: {max_value: 1, per: unit, lr: 0.01}
    - class_path: torch_normnets.callbacks.Lipschitz
      init_args: {max_value: 9, relative: true, center: initial, blocks: 2}
    - class_path: torch_normnets.callbacks.DualAscent
    - class_path: torch_normnets.callbacks.ParameterNormMonitor
    - class_path: torch_normnets.callbacks.AxiomMonitor
    - class_path: torch_normnets.callbacks.ContourLogger
    - class_path: torch_normnets.callbacks.FeasibleCheckpoint
"""


@pytest.mark.filterwarnings("ignore:.*(leaves out head|No checkpoint met)")
def test_every_callback_from_a_yaml_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "config.yaml").write_text(CONFIG)
    defaults = {**QUIET, "logger": True, "enable_checkpointing": True}
    cli = LightningCLI(Configurable, trainer_defaults=defaults, args=["fit", "-c", "config.yaml"])
    assert set(callbacks.__all__) <= {type(callback).__name__ for callback in cli.trainer.callbacks}
    assert_close(cli.model.first.weight.norm(dim=1), torch.full((6,), 2.0))
    assert cli.model.last.weight.norm(dim=1).max() <= 0.25 + 1e-6
    assert cli.model.constraint.multiplier > 0
    assert cli.trainer.callback_metrics["AxiomMonitor/head/triangle"] == 0
    images = EventAccumulator(cli.trainer.log_dir).Reload().Tags()["images"]
    assert images == ["ContourLogger/head"]


def test_the_yaml_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (config,) = blocks(ROOT / "docs/weights.md", "yaml")
    (tmp_path / "config.yaml").write_text(config)
    cli = LightningCLI(Regression, args=["-c", "config.yaml"], run=False)
    assert [callback.max_value for callback in cli.trainer.callbacks[:1]] == [3.0]
    assert isinstance(cli.trainer.callbacks[1].onto, Sphere)
