"""What a constrained problem is, and the parts that several are built from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

_images, _labels = load_digits(return_X_y=True)
_order = torch.randperm(len(_labels), generator=torch.Generator().manual_seed(0))
X, Y = torch.tensor(_images / 16).float()[_order], torch.tensor(_labels)[_order]
TRAIN = 1300


@dataclass
class Problem:
    optimizer: torch.optim.Optimizer
    limit: list[float]
    steps: int
    batch: Callable[[int], tuple[Tensor, Tensor, Tensor | None]]
    """The loss, the quantity, and the measured quantity if it differs."""
    truth: Callable[[], tuple[Tensor, Tensor]]
    """The quantity without sampling noise, and a cost that says how bad the model is."""
    kind: str = "max_value"
    slack: float = 0.05
    """The violation that passes, as a share of the limit, or in full if that is zero."""
    floor: float = 0.0
    """A difference in cost that is too small to count."""
    unit: float = 1.0
    """What the fixed rates are multiplied by, so that the sweep covers a good one."""
    schedule: Callable[[int], float] | None = None
    """What the limit is multiplied by at each step. It ends at 1."""
    scheduler: torch.optim.lr_scheduler.LRScheduler | None = None
    quantity_scale: float = 1.0
    """What the constraint sees the quantity and its limit multiplied by."""

    def limit_at(self, t: int) -> Tensor:
        factor = self.quantity_scale * (self.schedule(t) if self.schedule else 1)
        return factor * torch.tensor(self.limit)

    def rescaled(self, loss_scale: float, quantity_scale: float) -> "Problem":
        """The same problem in other units. SGD's rate follows, as its user would make it."""

        def batch(t: int) -> tuple[Tensor, Tensor, Tensor | None]:
            loss, quantity, measured = self.batch(t)
            measured = None if measured is None else quantity_scale * measured
            return loss_scale * loss, quantity_scale * quantity, measured

        if isinstance(self.optimizer, torch.optim.SGD):
            for group in self.optimizer.param_groups:
                group["lr"] /= loss_scale
        return replace(self, batch=batch, quantity_scale=quantity_scale)


def sampled(
    on: Callable[..., tuple[Tensor, ...]], count: int, size: int
) -> tuple[Callable, Callable]:
    """`batch` and `truth` from `on(rows)`: the loss, the quantity and perhaps its measurement."""

    def batch(t: int) -> tuple[Tensor, ...]:
        return (*on(torch.randint(count, (size,))), None)[:3]

    def truth() -> tuple[Tensor, Tensor]:
        parts = on(torch.arange(count))
        return parts[-1], parts[0]

    return batch, truth


def exact(on: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Callable, Callable]:
    """The same from a loss and a quantity that have no noise."""
    return lambda t: (*on(), None), lambda: on()[::-1]


def adam(parameters: Iterable, lr: float) -> torch.optim.Adam:
    return torch.optim.Adam(parameters, lr, fused=True)


def mlp(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def pretrained(net: nn.Module, steps: int, smoothing: float = 0.0) -> nn.Module:
    optimizer = adam(net.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(X), Y, label_smoothing=smoothing).backward()
        optimizer.step()
    return net
