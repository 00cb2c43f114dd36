"""Random hulls: our norms trained by gradient alone, beside the best of torchqmet."""

import copy
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.timing import parser, peer, row, table
from examples.hull_study import hull, mse
from torch_normnets import DeepNorm, PolyhedralNorm, WideNorm
from torch_normnets.datamodules import HullDataModule
from torch_normnets.tasks import fit_norm, fit_polytope
from torch_normnets.tasks.hulls import recipe
from torch_normnets.tasks.hulls.smoothing import soft_maximum
from torch_normnets.tasks.hulls.whitening import whitening

TUNING_SEEDS, FIRST_SEED = range(100, 105), 200
CASES = [  # shape, training points, dimensions, noise, hulls
    ("asymmetric", 128, 2, 0.0, 20),
    ("symmetric", 128, 2, 0.0, 20),
    ("asymmetric", 16, 2, 0.0, 10),
    ("asymmetric", 128, 2, 0.02, 10),
    ("asymmetric", 128, 5, 0.0, 10),
    ("asymmetric", 128, 8, 0.0, 5),
]
Fit = Callable[[HullDataModule], nn.Module]


class AsNorm(nn.Module):
    """A distance from the origin, on inputs that are whitened as ours are."""

    def __init__(self, distance: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.distance = distance
        self.register_buffer("whitening", whitening(x).matrix)

    def forward(self, x: Tensor) -> Tensor:
        return self.distance(x @ self.whitening, torch.zeros_like(x))


def fit_peer(
    make: Callable[[int], nn.Module],
    lr: float,
    steps: int,
    device: str,
    data: HullDataModule,
    is_soft: bool = False,
) -> nn.Module:
    """Adam with a cosine schedule, then L-BFGS if that lowers the training error."""
    head = AsNorm(make(data.dim), data.train[0]).to(device, torch.float64)
    x, target = (part.to(device) for part in data.train)
    adam = torch.optim.Adam(head.parameters(), lr, betas=(0.9, 0.99), foreach=True)

    def closure() -> Tensor:
        head.zero_grad()
        loss = 1e8 * (head(x) - target).square().mean()
        loss.backward()
        return loss

    def soften(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return soft_maximum(inputs[0], progress) if is_soft else output

    with head.distance.reduction.register_forward_hook(soften):
        for step in range(steps):
            progress = step / steps
            adam.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * progress)) / 2
            adam.step(closure)
    loss, unpolished = closure(), copy.deepcopy(head)
    options = {"max_iter": steps // 2, "history_size": 20, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS(head.parameters(), **options).step(closure)
    return head if closure() < loss else unpolished


def peer_fits(torchqmet: ModuleType, shape: str, steps: int, device: str) -> list[dict[str, Fit]]:
    """Its own heads, and a Deep Norm of one layer, which is a polytope, under our soft maximum."""
    options = {"transforms": (), "symmetric": shape == "symmetric"}
    heads = {
        "Deep": lambda dim: torchqmet.DeepNorm(dim, 64, **options),
        "Wide": lambda dim: torchqmet.WideNorm(dim, 32, 4, **options),
        "polytope": lambda dim: torchqmet.DeepNorm(
            dim, 64, num_layers=1, reduction="max", **options
        ),
    }
    fit = partial(partial, fit_peer)
    plain = {
        f"{name}, {lr:g}": fit(make, lr, steps, device)
        for (name, make), lr in product(heads.items(), (1e-2, 3e-2))
    }
    soft = {
        f"{lr:g}": fit(heads["polytope"], lr, steps, device, is_soft=True) for lr in (0.02, 0.05)
    }
    return [plain, soft]


def fit_ours(
    make: Callable[..., nn.Module], steps: int | None, device: str, data: HullDataModule
) -> nn.Module:
    head = make(data.dim, device=device, dtype=torch.float64)
    return fit_norm(head, *data.train, steps=steps, polytopes=False)


def errors(fit: Fit, hulls: Sequence[HullDataModule], split: str = "test") -> list[float]:
    found = []
    for data in hulls:
        torch.manual_seed(data.seed)
        found.append(mse(fit(data), getattr(data, split)[0]))
    return found


def best(fits: dict[str, Fit], tuning: Sequence, hulls: Sequence, finalists: int) -> str:
    """The fits that do best on validation points of other hulls run on these; the better counts."""
    trials = {name: statistics.fmean(errors(fit, tuning, "val")) for name, fit in fits.items()}
    found = {name: errors(fits[name], hulls) for name in sorted(fits, key=trials.get)[:finalists]}
    name = min(found, key=lambda name: statistics.fmean(found[name]))
    return f"{summary(found[name])} ({name})"


def summary(found: Sequence[float]) -> str:
    return " / ".join(f"{f(found):.1e}" for f in (statistics.median, statistics.fmean, max))


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    args = options.parse_args(argv)
    torch.set_num_threads(1)
    torchqmet, steps, peer_steps = peer("torchqmet"), *((5, 10) if args.quick else (None, 600))
    heads = {"Polyhedral": PolyhedralNorm, "Deep": DeepNorm}
    heads["Wide"] = partial(WideNorm, component_size=8)
    columns = "ours", "torchqmet", "torchqmet with our soft maximum", "polytope search"
    table("Test MSE: median / mean / worst", "shape, k, dim, noise", "hulls", *columns)
    for case in [("asymmetric", 16, 2, 0.0, 1)] if args.quick else [CASES[i] for i in args.cases]:
        shape, size, dim, noise, count = case
        make = partial(hull, shape, size, dim=dim, noise=noise)
        tuning = [make(seed) for seed in TUNING_SEEDS[:count]]
        hulls = [make(FIRST_SEED + i) for i in range(count)]
        peers = peer_fits(torchqmet, shape, peer_steps, args.device) if torchqmet else []
        symmetric = shape == "symmetric"
        ours = {
            name: partial(fit_ours, partial(kind, symmetric=symmetric), steps, args.device)
            for name, kind in heads.items()
        }
        cells = [best(ours, tuning, hulls, 1), *(best(fits, tuning, hulls, 2) for fits in peers)]
        cells += [""] * (2 - len(peers))
        search = partial(errors, lambda data: fit_polytope(*data.train), hulls)
        cells.append(summary(search()))
        if size == 16:
            with mock.patch.object(recipe, "SPLINE_DIM", 0):
                cells[-1] += f"; without its spline {summary(search())}"
        row(f"{shape}, {size}, {dim}, {noise:g}", count, *cells)


if __name__ == "__main__":
    main()
