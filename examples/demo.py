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
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from torch_normnets import DeepNorm, MahalanobisNorm, PolyhedralNorm, WideNorm
from torch_normnets.baselines import MLP
from torch_normnets.callbacks import ContourLogger, MaxNorm, NormBudget, ParameterNormMonitor
from torch_normnets.datamodules import HullDataModule
from torch_normnets.diagnostics import ContourRow, contour_figure
from torch_normnets.tasks import NormRegression

UNIT_LIMIT, BUDGET = 1.5, 12.0


class Classifier(L.LightningModule):
    """An ordinary model, which knows nothing of torch_normnets."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(64, 128), nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.hidden(x).relu())

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("digits/train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def trainer(out: Path, name: str, epochs: int, callback: L.Callback) -> L.Trainer:
    print(f"\n{name}", flush=True)
    return L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[callback, TQDMProgressBar(refresh_rate=20)],
        logger=TensorBoardLogger(out / "tensorboard", name=name, default_hp_metric=False),
        log_every_n_steps=10,
        check_val_every_n_epoch=10,
        enable_checkpointing=False,
        enable_model_summary=False,
    )


def limit_weights(out: Path, epochs: int) -> dict[str, tuple[float, float, float]]:
    """Test accuracy, the longest unit and the norm of all weights, for each callback."""
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    train, test = random_split(digits, [0.8, 0.2], torch.Generator().manual_seed(0))
    x, y = digits[test.indices]
    runs = {
        "unconstrained": ParameterNormMonitor(),
        "MaxNorm": MaxNorm(UNIT_LIMIT),
        "NormBudget": NormBudget(BUDGET),
    }
    results = {}
    for name, callback in runs.items():
        torch.manual_seed(0)
        model = Classifier()
        trainer(out, f"digits/{name}", epochs, callback).fit(model, DataLoader(train, 64, True))
        units = torch.cat([layer.weight.norm(dim=1) for layer in (model.hidden, model.output)])
        accuracy = (model(x).argmax(1) == y).float().mean()
        results[name] = accuracy.item(), units.max().item(), units.norm().item()
    return results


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/demo"))
    parser.add_argument("--digit-epochs", type=int, default=40)
    parser.add_argument("--hull-epochs", type=int, default=300)
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    # Lightning's advice for large data, and its own use of a deprecated class of torch.
    warnings.filterwarnings("ignore", ".*(many workers|training batches|LeafSpec)")

    limited = limit_weights(args.out, args.digit_epochs)
    errors = learn_norms(args.out, args.hull_epochs)

    print(f"\n{'Digits':<15}{'accuracy':<10}{'longest unit':<20}norm of all weights")
    for name, (accuracy, unit, total) in limited.items():
        unit_text = f"{unit:.3f}" + (f" (limit {UNIT_LIMIT:g})" if name == "MaxNorm" else "")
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
