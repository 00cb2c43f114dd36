"""Both jobs of the package in one run: limits on a classifier's weights, then learned norms."""

import argparse
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

from torch_normnets import DeepNorm, MahalanobisNorm, PolyhedralNorm, WideNorm
from torch_normnets.baselines import MLP
from torch_normnets.callbacks import ContourLogger, MaxNorm, NormBudget, ParameterNormMonitor
from torch_normnets.datamodules import HullDataModule
from torch_normnets.diagnostics import ContourRow, contour_figure
from torch_normnets.tasks import NormRegression

GROWTH, BUDGET, RANDOM_LABELS = 2.0, 12.0, 0.4


class Classifier(L.LightningModule):
    """An ordinary model, which knows nothing of torch_normnets."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(64, 256), nn.Linear(256, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.hidden(x).relu())

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.log("val_error", (self(batch[0]).argmax(1) != batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


class OneBar(ProgressBar):
    """One bar for the whole fit, with the latest validation error."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def on_train_start(self, trainer: L.Trainer, *_: object) -> None:
        self.bar = tqdm(desc=f"{self.name:<21}", total=trainer.max_epochs, unit="epoch")

    def on_train_epoch_end(self, trainer: L.Trainer, *_: object) -> None:
        errors = {key: x for key, x in trainer.callback_metrics.items() if "val_" in key}
        self.bar.set_postfix({key: f"{x:.1e}" for key, x in errors.items()}, refresh=False)
        self.bar.update()

    def on_train_end(self, *_: object) -> None:
        self.bar.close()


def trainer(out: Path, name: str, epochs: int, callback: L.Callback) -> L.Trainer:
    return L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[OneBar(name), callback],
        logger=TensorBoardLogger(out / "tensorboard", name=name, default_hp_metric=False),
        log_every_n_steps=10,
        check_val_every_n_epoch=max(1, epochs // 30),
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def limit_weights(out: Path, epochs: int) -> dict[str, tuple[float, float, float]]:
    """Test accuracy, the largest growth of a unit and the norm of all weights, for each callback.

    Many training labels are wrong, and weights that are free to grow learn them by heart.
    """
    torch.manual_seed(0)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, (train, validation, test) = x.float() / 16, torch.randperm(len(y)).split([1200, 200, 397])
    noisy = y.where(torch.rand(len(y)) > RANDOM_LABELS, torch.randint(10, y.shape))
    loaders = (
        DataLoader(TensorDataset(x[train], noisy[train]), 64, shuffle=True),
        DataLoader(TensorDataset(x[validation], y[validation]), 200),
    )
    runs = {
        "unconstrained": ParameterNormMonitor(),
        "MaxNorm": MaxNorm(GROWTH, relative=True),
        "NormBudget": NormBudget(BUDGET),
    }
    results = {}
    for name, callback in runs.items():
        torch.manual_seed(0)
        model = Classifier()
        first = unit_lengths(model)
        trainer(out, f"digits/{name}", epochs, callback).fit(model, *loaders)
        accuracy, units = (model(x[test]).argmax(1) == y[test]).float().mean(), unit_lengths(model)
        results[name] = accuracy.item(), (units / first).max().item(), units.norm().item()
    return results


def unit_lengths(model: Classifier) -> torch.Tensor:
    return torch.cat([layer.weight.detach().norm(dim=1) for layer in (model.hidden, model.output)])


def learn_norms(out: Path, epochs: int) -> dict[str, float]:
    """The test error of each head on a random asymmetric hull."""
    torch.manual_seed(0)
    data = HullDataModule("asymmetric")
    heads = {
        "Mahalanobis": MahalanobisNorm(2),
        "Deep": DeepNorm(2),
        "Wide": WideNorm(2, component_size=8),
        "Polyhedral": PolyhedralNorm(2),
        "MLP": MLP(2),
    }
    errors = {}
    for name, head in heads.items():
        fitter = trainer(out, f"hull/{name}", epochs, ContourLogger(every_n_epochs=100))
        fitter.fit(NormRegression(head), data)
        x, norm = data.test
        errors[name] = (head(x) - norm).square().mean().item()
    row = ContourRow(heads, data.true_norm, data.train[0])
    contour_figure(row).savefig(out / "contours.png", dpi=150)
    return errors


def main(argv: Sequence[str] | None = None) -> tuple[dict, dict]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/demo"), help="for the results")
    parser.add_argument("--digit-epochs", type=int, default=80, help="for each classifier")
    parser.add_argument("--hull-epochs", type=int, default=300, help="for each norm")
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    # Lightning's advice for large data, and its own use of a deprecated class of torch.
    warnings.filterwarnings("ignore", ".*(many workers|training batches|LeafSpec)")

    limited = limit_weights(args.out, args.digit_epochs)
    errors = learn_norms(args.out, args.hull_epochs)

    print(f"\nDigits, with {RANDOM_LABELS:.0%} of the training labels drawn at random")
    print(f"{'':<15}{'accuracy':<10}{'growth of a unit':<20}norm of all weights")
    for name, (accuracy, unit, total) in limited.items():
        unit_text = f"{unit:.2f}x" + (f" (limit {GROWTH:g})" if name == "MaxNorm" else "")
        total_text = f"{total:.3f}" + (f" (budget {BUDGET:g})" if name == "NormBudget" else "")
        print(f"{name:<15}{accuracy:<10.1%}{unit_text:<20}{total_text}")
    print(f"\n{'Hull':<15}test MSE")
    for name, error in errors.items():
        print(f"{name:<15}{error:.1e}")
    print(f"\nThe contour figure is {args.out / 'contours.png'}. For the curves and pictures, run:")
    beside_python = Path(sys.executable).with_name("tensorboard")
    command = os.path.relpath(beside_python) if beside_python.exists() else "tensorboard"
    print(f"  {command} --logdir {shlex.quote(str(args.out / 'tensorboard'))}")
    return limited, errors


if __name__ == "__main__":
    main()
