"""Penalties, multipliers and projection: four pictures in two weights, then two claims on digits.

The claims are from Goodfellow, Bengio and Courville, Deep Learning, section 7.2: a penalty can
leave dead units, and projection survives high learning rates.
"""

import argparse
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import lightning as L
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Polygon
from sklearn.datasets import load_digits
from torch import Tensor, nn

from torch_normnets.callbacks import MaxNorm, NormBudget, NormPenalty

BEST = torch.tensor([2.0, 1.0])


def fit(model: L.LightningModule, batches: Sequence[object], *callbacks: L.Callback) -> None:
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, callbacks=list(callbacks), barebones=True)
    trainer.fit(model, iter(batches))


class Bowl(L.LightningModule):
    """J = ‖w − (2, 1)‖² for each row w. It records the weights and `watch()` after each step."""

    def __init__(self, start: Tensor, lr: float, watch: Callable[[], float]) -> None:
        super().__init__()
        self.layer, self.lr, self.watch = nn.Linear(2, len(start), bias=False), lr, watch
        self.layer.weight.data.copy_(start)
        self.path, self.watched = [start], [0.0]

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        return (self.layer.weight - BEST).square().sum()

    def on_train_batch_end(self, *_: object) -> None:
        self.path.append(self.layer.weight.detach().clone())
        self.watched.append(self.watch())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr)


def descend(callback: L.Callback, start: Tensor, steps: int = 150, lr: float = 0.05) -> Bowl:
    bowl = Bowl(start.view(-1, 2), lr, lambda: float(getattr(callback, "multiplier", 0)))
    fit(bowl, range(steps), callback)
    return bowl


def plane(axes: Axes, title: str, bowl: bool = True) -> None:
    axes.set(title=title, aspect="equal", xlabel="$w_1$", ylabel="$w_2$")
    if bowl:
        for radius in (0.5, 1, 1.5, 2, 2.5):
            axes.add_patch(Circle(BEST.tolist(), radius, fill=False, color="0.85"))
        axes.plot(*BEST, "k*")
        axes.set(xlim=(-1.8, 2.6), ylim=(-1.8, 2.2))


def pictures() -> Figure:
    figure = Figure(figsize=(10, 9), layout="constrained")
    (penalty, multiplier), (path, units) = figure.subplots(2, 2)

    plane(penalty, "A penalty stops on the ball that it implies")
    w = descend(NormPenalty(1.0), BEST).path[-1][0]
    penalty.add_patch(Circle((0, 0), w.norm().item(), fill=False, color="C0"))
    penalty.plot(*w, "o", color="C0", label=r"$\|w\|_2^2$, α = 1")
    w = descend(NormPenalty(1.0, p=1), BEST).path[-1][0]
    corners = w.norm(1) * torch.tensor([[1, 0], [0, 1], [-1, 0], [0, -1]])
    penalty.add_patch(Polygon(corners, fill=False, color="C1"))
    penalty.plot(*w, "o", color="C1", label=r"$\|w\|_1$, α = 1")

    for rate in (3.0, 0.05, "auto"):
        bowl = descend(NormBudget(1.0, power=2, lr=rate), BEST)
        multiplier.plot(bowl.watched, label=f"lr = {rate}")
    multiplier.axhline(math.sqrt(5) - 1, color="k", linestyle=":", label="√5 − 1")
    multiplier.set(title=r"The multiplier for $\|w\|^2 \leq 1$", xlabel="step", ylabel="α")

    plane(path, "Projected descent slides along the limit")
    path.add_patch(Circle((0, 0), 1, fill=False, color="C0"))
    for start in ((0.0, 0.0), (-0.3, -0.9)):
        steps = torch.cat(descend(MaxNorm(1.0), torch.tensor(start)).path)
        path.plot(*steps.T, ".-", label=f"from {start}")

    plane(units, "Three units under a limit of 1", bowl=False)
    units.add_patch(Circle((0, 0), 1, fill=False, color="0.6"))
    rows = torch.tensor([[1.8, 2.4], [0.12, -0.16], [-2.0, 1.5]])
    for row in rows:
        units.plot([0, row[0]], [0, row[1]], color="0.85")
    units.plot(*rows.T, "ko", label="before")
    for per, marker in (("unit", "s"), ("tensor", "^")):
        after = descend(MaxNorm(1.0, per=per), rows, steps=1, lr=0).path[-1]
        units.plot(*after.T, marker, label=f'per="{per}"')
    for axes in figure.axes:
        axes.legend(fontsize=9)
    return figure


class Network(L.LightningModule):
    def __init__(self, lr: float, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.output, self.lr = nn.Linear(128, 10), lr

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.output(self.body(batch[0])), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


def on_digits(steps: int, lr: float, seed: int, *callbacks: L.Callback) -> Tensor:
    """Test accuracy, the shares of silent and of vanished hidden units, and the weights' norm."""
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images / 16).float(), torch.tensor(labels)
    model = Network(lr, seed)
    train, test = torch.randperm(len(x)).split(1400)
    fit(model, [(x[rows], y[rows]) for rows in train[torch.randint(1400, (steps, 64))]], *callbacks)
    with torch.no_grad():
        accuracy = (model.output(model.body(x[test])).argmax(1) == y[test]).float().mean()
        silent = torch.cat([model.body[:2](x), model.body(x)], 1).amax(0) == 0
        lengths = [layer.weight.norm(dim=1) for layer in (*model.body[::2], model.output)]
        vanished = torch.cat([units < 0.05 * units.max() for units in lengths[:2]])
        shares = silent.float().mean(), vanished.float().mean()
        return torch.stack([accuracy, *shares, torch.cat(lengths).norm()])


def main(argv: Sequence[str] | None = None) -> dict[tuple[float, str], list[float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("outputs/penalty_vs_projection"), help="for the picture"
    )
    parser.add_argument("--steps", type=int, default=1500, help="of SGD")
    parser.add_argument("--seeds", type=int, default=3, help="runs for each method")
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[0.05, 0.3, 0.6, 1.0, 3.0], help="of SGD"
    )
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*LeafSpec")
    args.out.mkdir(parents=True, exist_ok=True)
    pictures().savefig(args.out / "two_weights.png", dpi=90)
    print(f"Saved {args.out / 'two_weights.png'}. On digits, medians of {args.seeds} seeds:\n")

    methods = {
        "none": lambda: [],
        "NormPenalty(2e-3)": lambda: [NormPenalty(2e-3)],
        "MaxNorm(0.75)": lambda: [MaxNorm(0.75)],
    }
    print(
        "| rate | method | accuracy | silent units | vanished units | norm |\n" + "| --- " * 6 + "|"
    )
    results = {}
    for lr in args.rates:
        for name, make in methods.items():
            runs = torch.stack([on_digits(args.steps, lr, s, *make()) for s in range(args.seeds)])
            accuracy, silent, vanished, norm = results[lr, name] = runs.median(0).values.tolist()
            print(
                f"| {lr:g} | {name} | {accuracy:.1%} | {silent:.0%} | {vanished:.0%} | {norm:.3g} |"
            )
    return results


if __name__ == "__main__":
    main()
