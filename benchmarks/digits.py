"""Small classifiers of scikit-learn's digits. They know nothing of this package."""

import logging
import warnings
from collections.abc import Iterator

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from sklearn.datasets import load_digits
from torch import Tensor, nn

_DIGITS = load_digits()
IMAGES = torch.tensor(_DIGITS.data / 16, dtype=torch.float32)
LABELS = torch.tensor(_DIGITS.target)


MODELS = {
    "linear": lambda: nn.Linear(64, 10),
    "MLP": lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    "CNN": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 12, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(192, 10),
    ),
}


class Classifier(LightningModule):
    def __init__(self, model: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = MODELS[model]()

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3, fused=True)


def batches(steps: int, size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for rows in torch.randint(len(IMAGES), (steps, size), generator=generator):
        yield IMAGES[rows], LABELS[rows]


def silent_trainer(*callbacks: Callback, **options: object) -> Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    warnings.filterwarnings("ignore", "The constraint")
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "barebones": True}
    return Trainer(callbacks=list(callbacks), **{**defaults, **options})
