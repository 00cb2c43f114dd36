"""Trains a convolutional network on digits down to a stated density, with no rate to tune.

Each channel and hidden unit has a hard-concrete gate (Louizos, Welling and Kingma, 2018), and one
constraint holds each layer's expected density at the target (Gallego-Posada et al., 2022).
"""

import argparse
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import DualAscent, FeasibleCheckpoint


class Gates(nn.Module):
    """Multiplies each channel by a random gate that can be exactly 0, or in eval by its median."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(1 + 0.01 * torch.randn(channels))

    def density(self) -> Tensor:
        """The chance that a gate is open."""
        return torch.sigmoid(self.logits + 2 / 3 * math.log(11)).mean()

    def gates(self) -> Tensor:
        noise = torch.rand_like(self.logits).logit(1e-6) if self.training else 0
        return (1.2 * torch.sigmoid(1.5 * (self.logits + noise)) - 0.1).clamp(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return (x.movedim(1, -1) * self.gates()).movedim(-1, 1)


class SparseClassifier(L.LightningModule):
    def __init__(self, density: float) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 32, 3), nn.ReLU(), Gates(32)),
            *(nn.Conv2d(32, 48, 3, stride=2), nn.ReLU(), Gates(48), nn.Flatten()),
            *(nn.Linear(192, 96), nn.ReLU(), Gates(96), nn.Linear(96, 10)),
        )
        self.gates = [layer for layer in self.net if isinstance(layer, Gates)]
        self.density = LagrangeConstraint(max_value=density, shape=len(self.gates))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        return loss + self.density(torch.stack([gates.density() for gates in self.gates]))

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.density(torch.stack([gates.density() for gates in self.gates]))
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = [p for name, p in self.named_parameters() if "logits" not in name]
        logits = {"params": [gates.logits for gates in self.gates], "lr": 2e-2}
        return torch.optim.Adam([{"params": weights}, logits], 2e-3, fused=True)


def main(argv: Sequence[str] | None = None) -> tuple[float, list[float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--density", type=float, default=0.25, help="of each layer")
    parser.add_argument("--epochs", type=int, default=150, help="of 20 steps")
    parser.add_argument("--out", type=Path, default=Path("outputs/sparsity"), help="for logs")
    args = parser.parse_args(argv)
    warnings.filterwarnings("ignore", ".*(many workers|training batches|LeafSpec)")

    torch.manual_seed(0)
    x, y = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(x / 16).float().view(-1, 1, 8, 8), torch.tensor(y))
    train, validation, test = random_split(digits, [0.7, 0.1, 0.2])
    model, best = SparseClassifier(args.density), FeasibleCheckpoint(monitor="val_loss")
    L.Trainer(
        accelerator="cpu",
        max_epochs=args.epochs,
        callbacks=[DualAscent(), best, TQDMProgressBar(refresh_rate=20)],
        check_val_every_n_epoch=5,
        default_root_dir=args.out,
        enable_model_summary=False,
    ).fit(model, DataLoader(train, 64, shuffle=True), DataLoader(validation, 256))

    model.load_state_dict(torch.load(best.best_model_path, weights_only=True)["state_dict"])
    x, y = digits[test.indices]
    accuracy = (model.eval().net(x).argmax(1) == y).float().mean().item()
    densities = [gates.density().item() for gates in model.gates]
    kept = ", ".join(f"{g.gates().count_nonzero()} of {len(g.logits)}" for g in model.gates)
    print(f"\nThe best checkpoint within the limit has a test accuracy of {accuracy:.1%}.")
    print(f"Its densities are {', '.join(f'{d:.1%}' for d in densities)}; it keeps {kept} units.")
    return accuracy, densities


if __name__ == "__main__":
    main()
