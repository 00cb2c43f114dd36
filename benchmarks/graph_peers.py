"""Other ways to hold a graph's costs in as many numbers, trained as ours is."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from torch_normnets.datamodules import GraphDataModule
from torch_normnets.datamodules.pairs import TRAIN, VAL
from torch_normnets.tasks import GraphDistance
from torch_normnets.tasks.graphs.report import RangeReport, mean_relative_error, near_figures
from torch_normnets.tasks.running import run

FEATURES = 64
SETTINGS = [("landmarks", 1), ("landmarks", 4), ("landmarks", 16), ("random", 16)]
"""A peer's start, and its rate as a multiple of ours."""
SAME_FORMULA = "torchqmet IQE, maximum of 64, with our repairs"
Predict = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def report(predict: Predict, data: GraphDataModule, split: int) -> RangeReport:
    pairs, rows, nodes = data.pairs(split), data.rows(split), torch.arange(data.num_nodes)
    table = torch.stack([predict(source.expand_as(nodes), nodes).cpu() for source in rows.source])
    table[rows.cost.isinf()] = torch.inf  # ours looks that up, so they may too
    error = mean_relative_error(predict(pairs.source.long(), pairs.target.long()), pairs.cost)
    return RangeReport(error, *near_figures(table, rows))


def farthest_landmarks(data: GraphDataModule) -> Predict:
    """The classic bound from 32 landmarks, each as far as possible from the others."""
    largest = data.graph.component == np.bincount(data.graph.component).argmax()
    nearest, potentials = np.where(largest, np.inf, -1), []
    for _ in range(FEATURES // 2):
        root = nearest.argmax()[None]
        out, back = (next(data.graph.trees(root, inward=way))[1][0] for way in (False, True))
        nearest = np.minimum(nearest, out + back)
        potentials += [np.minimum(out, out[largest].max()), -np.minimum(back, back[largest].max())]
    columns = torch.tensor(np.stack(potentials, 1))
    return lambda source, target: (columns[target] - columns[source]).amax(-1).relu()


class Formula(nn.Module):
    def __init__(self, formula: Predict) -> None:
        super().__init__()
        self.forward = formula


def rivals(torchqmet: ModuleType | None) -> dict[str, Callable[[], nn.Module]]:
    heads = {
        "Euclidean embedding": lambda: Formula(lambda x, y: (y - x).norm(dim=-1)),
        "asymmetric L1 embedding": lambda: Formula(lambda x, y: (y - x).relu().sum(-1)),
    }
    if torchqmet:
        heads["torchqmet IQE, components of 2"] = partial(torchqmet.IQE, FEATURES, 2)
        heads["torchqmet Deep Norm"] = partial(torchqmet.DeepNorm, FEATURES, 64)
        heads[SAME_FORMULA] = partial(torchqmet.IQE, FEATURES, 1, reduction="max")
    return heads


class Peer(GraphDistance):
    """Our start, batches, loss and schedule around another head."""

    def __init__(self, data: GraphDataModule, head: nn.Module, setting: tuple, repairs: bool):
        super().__init__(data, FEATURES)
        self.head, (start, self.faster), self.repairs = head, setting, repairs
        if start == "random":
            nn.init.normal_(self.encoder.weight, std=0.1)
        self.gain = 1.0
        source, target, cost = data.pairs(TRAIN)[torch.randint(len(data.pairs(TRAIN)), (4096,))]
        if not repairs:
            self.gain = (cost / self(source, target)).nanmedian().item()

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        x, y = (self.encoder(nodes.to(self.device)) for nodes in (source, target))
        return self.gain * self.scale * self.head(x, y)

    def configure_optimizers(self):
        lr = super().configure_optimizers()[0][0].defaults["lr"] * self.faster
        groups = [
            {"params": self.encoder.parameters(), "lr": lr},
            {"params": self.head.parameters()},
        ]
        # Not fused: torchqmet's Deep Norm would then miss that it has to clamp its weights.
        optimizer = torch.optim.Adam(groups, 3e-3, betas=(0.9, 0.99))
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self._rate(step))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def _predict_in_training(self, source: Tensor, target: Tensor, sharpness: Tensor) -> Tensor:
        return self(source, target)

    def _repair(self) -> None:
        if self.repairs:  # they mean nothing for another formula
            super()._repair()


def trained(name: str, make: Callable, data: GraphDataModule, steps: int, device: str) -> Peer:
    """With the setting that does best in validation after an eighth of the steps."""

    def train(setting: tuple, steps: int) -> Peer:
        torch.manual_seed(0)
        model = Peer(data, make(), setting, repairs=name == SAME_FORMULA)
        options = {"max_steps": steps, "max_epochs": -1, "limit_val_batches": 0}
        run(model, torch.device(device), options, datamodule=data)
        model._repair()
        return model

    def score(setting: tuple) -> float:
        # Products, so that a large error on short trips does not decide alone.
        return (report(train(setting, steps // 8), data, VAL).shortfalls() + 1e-3).prod().item()

    return train(min(SETTINGS, key=score) if steps >= 8 else SETTINGS[0], steps)
