"""Estimates a Wasserstein distance whose true value is known, with a convolutional critic.

One distribution is the digits, and the other the same digits plus a fixed pattern, so the distance
is the pattern's length, 1. A critic that stretches no input can only underestimate it.
"""

import argparse
import logging
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from torch_normnets.callbacks import Lipschitz, Projection
from torch_normnets.constraints import Box, SpectralBall

IMAGES = nn.functional.interpolate(
    torch.tensor(load_digits().images / 16).float()[:, None], 16, mode="bilinear"
)
TRAIN, TEST = IMAGES[:1500], IMAGES[1500:]
WAVE = torch.linspace(0, 6, 16)
PATTERN = WAVE.sin()[:, None] * WAVE.cos()
PATTERN /= PATTERN.norm()


class Critic(L.LightningModule):
    """An ordinary model, which can also use torch's `spectral_norm` or a gradient penalty."""

    def __init__(self, wrap: Callable = lambda layer: layer, penalty: float = 0) -> None:
        super().__init__()
        self.net, self.penalty = nn.Sequential(), penalty
        for inputs, stride in ((1, 1), (12, 2), (12, 1)):
            self.net.extend([wrap(nn.Conv2d(inputs, 12, 3, stride, 1)), nn.LeakyReLU(0.2)])
        self.net.extend([nn.Flatten(), wrap(nn.Linear(12 * 8 * 8, 1))])

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = self.net(batch[0]).mean() - self.net(batch[1]).mean()
        if self.penalty:  # Gulrajani et al., 2017
            between = batch[0].lerp(batch[1], torch.rand(len(batch[0]), 1, 1, 1)).requires_grad_()
            (slope,) = torch.autograd.grad(self.net(between).sum(), between, create_graph=True)
            loss = loss + self.penalty * (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3, fused=True)

    @torch.no_grad()
    def estimate(self) -> float:
        net = self.net.eval()
        found = (net(TEST + PATTERN) - net(TEST)).mean().item()
        net.train()
        return found


class Watch(L.Callback):
    def __init__(self) -> None:
        self.estimates: list[float] = []

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: Critic, *_: object) -> None:
        if trainer.global_step % 20 == 0:
            self.estimates.append(pl_module.estimate())


METHODS = {
    "Lipschitz(1.0)": lambda: (Critic(), Lipschitz(1.0)),
    "SpectralBall(1.0)": lambda: (Critic(), Projection(SpectralBall(1.0))),
    "spectral_norm": lambda: (Critic(spectral_norm),),
    **{
        f"weights within ±{x}": lambda x=x: (Critic(), Projection(Box(-x, x)))
        for x in (0.01, 0.03, 0.1)
    },
    **{f"gradient penalty {x}": lambda x=x: (Critic(penalty=x),) for x in (1, 10, 100)},
}


def batches(steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    for first, second in torch.randint(len(TRAIN), (steps, 2, 32)):
        yield TRAIN[first], TRAIN[second] + PATTERN


def main(argv: Sequence[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300, help="a multiple of 20")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="of the runs")
    args = parser.parse_args(argv)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*LeafSpec")

    print(
        "| method | last estimate | lowest of those | highest at any time |\n" + "| --- " * 4 + "|"
    )
    results = {}
    for name, make in METHODS.items():
        watches = [Watch() for _ in args.seeds]
        for seed, watch in zip(args.seeds, watches, strict=True):
            torch.manual_seed(seed)
            critic, *limits = make()
            options = {"accelerator": "cpu", "max_steps": args.steps, "barebones": True}
            L.Trainer(callbacks=[*limits, watch], **options).fit(critic, batches(args.steps))
        last = [watch.estimates[-1] for watch in watches]
        results[name] = mean, most = statistics.fmean(last), max(max(w.estimates) for w in watches)
        print(f"| {name} | {mean:.3g} | {min(last):.3g} | {most:.3g} |", flush=True)
    return results


if __name__ == "__main__":
    main()
