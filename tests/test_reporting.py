"""What a fit says of its constraints: curves, the closing table, and the checkpoints it prefers."""

import csv
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from tests.training import TOO_SHORT_TO_SETTLE, Recorder, Regression, batches, trainer
from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import DualAscent, FeasibleCheckpoint, MaxNorm, NormBudget

pytestmark = TOO_SHORT_TO_SETTLE


def test_the_table_has_a_row_for_each_constraint_and_warns_of_none_that_is_met(capsys):
    model = Regression(LagrangeConstraint(max_value=100))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The constraint")
        trainer(DualAscent(), NormBudget(1.0), max_epochs=2, enable_progress_bar=True).fit(
            model, batches()
        )
    header, first, second = (
        line.split()
        for line in capsys.readouterr().out.splitlines()
        if "<=" in line or "multiplier" in line
    )
    assert header[-5:] == ["limit", "recent", "value", "multiplier", "met"]
    assert (first[:3], first[4:]) == (["constraint", "<=", "100"], ["0", "yes"])
    assert second[:4] + second[5:] == ["NormBudget", "<=", "1", "1", "yes"]


@pytest.mark.parametrize(
    ("quantity", "message"),
    [
        (lambda q: 2 + q, r"constraint is not met: its limit is <= 1, and its recent value is 2"),
        (lambda q: 2 + 0 * q.detach(), r"constraint is not met.*recent value is 2,.*detached"),
        (lambda q: q.detach() * torch.nan, "had no finite value in training"),
    ],
)
def test_a_constraint_that_is_not_met_is_a_warning(quantity, message):
    class Hopeless(Regression):
        def parts(self, batch):
            loss, size = super().parts(batch)
            return loss, quantity(size)

    model = Hopeless(LagrangeConstraint(max_value=1), torch.optim.Adam)
    with pytest.warns(UserWarning, match=message):
        trainer(DualAscent(), max_epochs=3).fit(model, batches())


class Scripted(Regression):
    """Each epoch has a given validation loss and quantity, and is within the limit in training."""

    SCRIPT = ((1.0, 3.0), (5.0, 0.9), (0.5, 2.0), (4.0, 0.5), (6.0, 0.1), (0.1, 1.5))

    def __init__(self):
        super().__init__(LagrangeConstraint(max_value=1))

    def parts(self, batch):
        return super().parts(batch)[0], torch.zeros(())

    def validation_step(self, batch, batch_idx):
        loss, quantity = self.SCRIPT[self.current_epoch % 6]
        self.log_dict({"val_loss": loss, "val_gain": -loss})
        self.constraint(torch.tensor(quantity + (3, -1)[batch_idx]), weight=(1, 3)[batch_idx])


def test_validation_calls_have_curves_of_their_own():
    model, logger = Scripted(), Recorder()
    fitter = trainer(DualAscent(), max_epochs=3, logger=logger, num_sanity_val_steps=1)
    fitter.fit(model, batches(), batches(2))
    points = logger.curves["DualAscent/constraint/val_violation"]
    assert points == [(6, 2), (13, pytest.approx(-0.1)), (20, 1)]
    assert model.constraint.multiplier == 0
    alone = trainer(DualAscent())
    alone.validate(model, batches(2), verbose=False)
    assert alone.callback_metrics["DualAscent/constraint/val_violation"] == 2


@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize(
    ("options", "best", "kept"),
    [
        ({"monitor": "val_loss"}, 3, {3}),
        ({"monitor": "val_gain", "mode": "max", "save_top_k": 2}, 3, {1, 3}),
        ({"monitor": "val_loss", "save_top_k": 4}, 3, {1, 3, 4, 5}),
        ({"monitor": "val_loss", "save_top_k": -1}, 3, {0, 1, 2, 3, 4, 5}),
        ({}, 4, {4}),
        ({"save_top_k": -1}, 4, {0, 1, 2, 3, 4, 5}),
    ],
)
def test_feasible_checkpoints_outrank_the_others(options, best, kept, is_resumed, tmp_path):
    for epochs, path in [(3, None), (6, "half.ckpt")] if is_resumed else [(6, None)]:
        saver = FeasibleCheckpoint(tmp_path / "kept", "{epoch}", **options)
        fitter = trainer(saver, DualAscent(), max_epochs=epochs, enable_checkpointing=True)
        fitter.fit(Scripted(), batches(2), batches(2), ckpt_path=path)
        fitter.save_checkpoint("half.ckpt")
    assert Path(saver.best_model_path).stem == f"epoch={best}"
    assert {int(path.stem[-1]) for path in (tmp_path / "kept").iterdir()} == kept


def test_without_validation_calls_it_judges_by_training(tmp_path):
    saver = FeasibleCheckpoint(
        tmp_path, "{step}", "NormBudget/norm", mode="max", every_n_train_steps=1
    )
    trainer(saver, NormBudget(1.0), max_epochs=6, enable_checkpointing=True).fit(
        Regression(), batches()
    )
    assert saver.best_model_score == pytest.approx(1)  # it began at 1.66


def test_it_says_so_if_none_was_feasible_or_there_is_no_constraint(tmp_path):
    options = {"max_epochs": 1, "enable_checkpointing": True}
    with pytest.warns(UserWarning, match="No checkpoint met"):
        trainer(FeasibleCheckpoint(), DualAscent(), **options).fit(
            Scripted(), batches(), batches(2)
        )
    with pytest.raises(ValueError, match="no constraint"):
        trainer(FeasibleCheckpoint(), **options).fit(Regression(), batches())


class Validated(Regression):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize("logger", [False, True])
@pytest.mark.parametrize(
    "when", [{}, {"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}]
)
def test_a_monitor_reads_the_value_of_the_weights_that_are_saved(logger, when, tmp_path):
    curve = "NormBudget/violation"
    saver = ModelCheckpoint(tmp_path / "kept", monitor=curve, save_top_k=-1, **when)
    callbacks = saver, EarlyStopping(curve, patience=9), NormBudget(1.0, lr=0.01)
    fitter = trainer(
        *callbacks, max_epochs=3, logger=logger and Recorder(), enable_checkpointing=True
    )
    fitter.fit(Validated(), batches(), batches(1) if when else None)
    assert len(saver.best_k_models) >= 3
    for path, seen in saver.best_k_models.items():
        state = torch.load(path, weights_only=True)["state_dict"]
        norm = torch.cat([state["first.weight"], state["last.weight"].T], 1).norm()
        assert seen == pytest.approx(norm.item() - 1, abs=1e-6)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_csv_log_has_one_row_for_a_step_with_its_epoch(accumulate, tmp_path):
    model, logger = Validated(LagrangeConstraint(max_value=1)), CSVLogger(tmp_path)
    options = {"log_every_n_steps": 2, "accumulate_grad_batches": accumulate}
    fitter = trainer(MaxNorm(1.0), DualAscent(), max_epochs=2, logger=logger, **options)
    fitter.fit(model, batches(4 * accumulate))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert [(row["step"], row["epoch"]) for row in rows] == [*zip("1357", "0011", strict=True)]
    assert all(all(row.values()) and len(row) > 10 for row in rows)


def test_manual_optimization_that_steps_on_every_fifth_batch_has_curves_throughout():
    class Rarely(Regression):
        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 5 == 0:
                self.optimizers().step()
                self.optimizers().zero_grad()

    model, logger = Rarely(), Recorder()
    model.automatic_optimization = False
    trainer(MaxNorm(0.5), max_epochs=1, logger=logger, log_every_n_steps=10).fit(model, batches(30))
    assert [step for step, _ in logger.curves["MaxNorm/norm_max/last.weight"]] == [9, 19, 29]
