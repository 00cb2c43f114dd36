"""Keeps a network able to learn over a long stream of tasks.

Each task shuffles the pixels of the digits anew. As the weights grow, each step changes the network
less and units fall silent, so later tasks are learned worse. A limit on each unit's length,
relative to where it started, is compared with a sweep of weight decay.
"""

import argparse
import logging
import statistics
import warnings
from collections.abc import Sequence

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torch_normnets.callbacks import MaxNorm

DIGITS = load_digits()
IMAGES, LABELS = torch.tensor(DIGITS.data / 16).float(), torch.tensor(DIGITS.target)
TRAIN, BATCH, PASSES = 1440, 32, 2


class Learner(L.LightningModule):
    """An ordinary model, for which each epoch is a new task."""

    def __init__(self, decay: float, lr: float) -> None:
        super().__init__()
        layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        self.net, self.decay, self.lr = nn.Sequential(*layers), decay, lr
        self.accuracies: list[float] = []

    def on_train_epoch_start(self) -> None:
        self.images = IMAGES[:, torch.randperm(64)]

    def training_step(self, rows: Tensor, batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(self.images[rows]), LABELS[rows])

    def on_train_epoch_end(self) -> None:
        hits = self.net(self.images[TRAIN:]).argmax(1) == LABELS[TRAIN:]
        self.accuracies.append(hits.float().mean().item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.decay, fused=True)


def accuracies(
    callbacks: list[L.Callback], decay: float, lr: float, tasks: int, seed: int
) -> tuple[float, float]:
    """On held-out images at the end of a task: for the first five tasks, and the last twenty."""
    torch.manual_seed(seed)
    model = Learner(decay, lr)
    rows = torch.cat([torch.randperm(TRAIN) for _ in range(PASSES)]).view(-1, BATCH)
    trainer = L.Trainer(accelerator="cpu", max_epochs=tasks, callbacks=callbacks, barebones=True)
    trainer.fit(model, DataLoader(rows, batch_size=None))
    return statistics.fmean(model.accuracies[:5]), statistics.fmean(model.accuracies[-20:])


def main(argv: Sequence[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--tasks", type=int, default=150, help="of 90 steps")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="of the runs")
    parser.add_argument("--lr", type=float, default=3e-3, help="of AdamW")
    decays = [0, 0.01, 0.03, 0.1, 0.2, 0.5]
    parser.add_argument("--decays", type=float, nargs="+", default=decays, help="of AdamW")
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec)")

    methods = {f"AdamW, decay {decay:g}": (list, decay) for decay in args.decays}
    methods["MaxNorm(2.0, relative=True)"] = (lambda: [MaxNorm(2.0, relative=True)], 0)
    print("| method | first 5 tasks | last 20 | points lost | at worst |\n" + "| --- " * 5 + "|")
    results = {}
    for name, (callbacks, decay) in methods.items():
        runs = [accuracies(callbacks(), decay, args.lr, args.tasks, seed) for seed in args.seeds]
        results[name] = first, last = tuple(map(statistics.fmean, zip(*runs, strict=True)))
        lost = f"{100 * (first - last):.1f} | {100 * max(a - b for a, b in runs):.1f}"
        print(f"| {name} | {first:.1%} | {last:.1%} | {lost} |", flush=True)
    return results


if __name__ == "__main__":
    main()
