"""Three small classifiers of scikit-learn's digits. They know nothing of this package."""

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


class RowReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.out = nn.LSTM(16, 32, batch_first=True), nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.lstm(x.view(-1, 4, 16))[0][:, -1])


MODELS = {
    "MLP": lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
    "CNN": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 12, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(192, 10),
    ),
    "LSTM": RowReader,
}


class Classifier(LightningModule):
    """SGD's rate is divided by the scale of the loss, as its user would have to do."""

    def __init__(self, model: str, optimizer: str, scale: float = 1.0, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.net, self.optimizer_name, self.scale = MODELS[model](), optimizer, scale

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return self.scale * nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.optimizer_name == "SGD":
            return torch.optim.SGD(self.parameters(), lr=0.05 / self.scale, momentum=0.9)
        return torch.optim.Adam(self.parameters(), lr=3e-3, fused=True)

    def weights(self) -> list[Tensor]:
        return [p.detach() for p in self.parameters() if p.ndim > 1]

    @torch.no_grad()
    def loss(self) -> float:
        return nn.functional.cross_entropy(self.net(IMAGES), LABELS).item()


def batches(steps: int, size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for rows in torch.randint(len(IMAGES), (steps, size), generator=generator):
        yield IMAGES[rows], LABELS[rows]


def silent_trainer(*callbacks: Callback, **options: object) -> Trainer:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "barebones": True}
    return Trainer(callbacks=list(callbacks), **{**defaults, **options})
