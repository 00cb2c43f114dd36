"""Random hulls: the Polyhedral Norm under `fit_norm`, beside the best of torchqmet."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from types import ModuleType

import torch
from torch import Tensor, nn

from benchmarks.timing import geometric_mean, parser, peer, row, table
from examples.hull_study import hull, mse
from torch_normnets import DeepNorm, PolyhedralNorm, WideNorm
from torch_normnets.datamodules import HullDataModule
from torch_normnets.tasks import fit_norm

TUNING_SEEDS = (100, 101, 102)
Fit = Callable[[HullDataModule], nn.Module]


class AsNorm(nn.Module):
    def __init__(self, distance: nn.Module) -> None:
        super().__init__()
        self.distance = distance

    def forward(self, x: Tensor) -> Tensor:
        return self.distance(x, torch.zeros_like(x))


def fit_peer(
    make: Callable[[int], nn.Module], lr: float, steps: int, device: str, data: HullDataModule
) -> nn.Module:
    """Adam with a cosine schedule, then L-BFGS if that lowers the training error."""
    head = AsNorm(make(data.dim)).to(device, torch.float64)
    x, target = (part.to(device) for part in data.train)
    adam = torch.optim.Adam(head.parameters(), lr, betas=(0.9, 0.99), foreach=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)

    def closure() -> Tensor:
        head.zero_grad()
        loss = 1e4 * (head(x) - target).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        adam.step(closure)
        schedule.step()
    loss, unpolished = closure(), copy.deepcopy(head)
    options = {"max_iter": steps // 10, "history_size": 20, "line_search_fn": "strong_wolfe"}
    torch.optim.LBFGS(head.parameters(), **options).step(closure)
    return head if closure() < loss else unpolished


def peer_fits(torchqmet: ModuleType, shape: str, steps: int, device: str) -> dict[str, Fit]:
    fits = {}
    kinds = {"Deep": (torchqmet.DeepNorm, 64), "Wide": (torchqmet.WideNorm, 32, 4)}
    symmetries = (False, True) if shape == "symmetric" else (False,)
    for (name, (kind, *sizes)), symmetric, lr in product(
        kinds.items(), symmetries, (3e-3, 1e-2, 3e-2)
    ):

        def make(
            dim: int, kind: type = kind, sizes: list = sizes, symmetric: bool = symmetric
        ) -> nn.Module:
            return kind(dim, *sizes, symmetric=symmetric, transforms=())

        fits[f"{name}{' symmetric' * symmetric}, {lr:g}"] = partial(
            fit_peer, make, lr, steps, device
        )
    return fits


def fit_ours(
    make: Callable[..., nn.Module], steps: int | None, device: str, data: HullDataModule
) -> nn.Module:
    return fit_norm(make(data.dim, device=device, dtype=torch.float64), *data.train, steps=steps)


def score(fit: Fit, hulls: Sequence[HullDataModule]) -> tuple[float, float, float]:
    """The median test error, the median time and the mean test error."""
    errors, times = [], []
    for data in hulls:
        torch.manual_seed(data.seed)
        start, head = time.perf_counter(), fit(data)
        times.append(time.perf_counter() - start)
        errors.append(mse(head, data.test[0]))
    return statistics.median(errors), statistics.median(times), statistics.fmean(errors)


def floor(data: HullDataModule) -> float:
    """The error of the true hull without the facets that no training point touches."""
    facets = data.hull.facets
    touched = facets[(data.train[0] @ facets.T).argmax(1).unique()]
    return ((data.test[0] @ touched.T).amax(1) - 1).square().mean().item()


def best_of_peer(
    fits: dict[str, Fit], make: Callable[[int], HullDataModule], seeds: range, tuning: Sequence[int]
) -> tuple[str, float, float, float]:
    """Its two best settings on other hulls both run on these, and the better one counts."""
    trials = {
        name: geometric_mean(mse(fit(data), data.val[0]) for data in map(make, tuning))
        for name, fit in fits.items()
    }
    finalists = sorted(trials, key=trials.__getitem__)[:2]
    results = [(name, *score(fits[name], [*map(make, seeds)])) for name in finalists]
    return min(results, key=lambda result: result[1])


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    torchqmet, steps, peer_steps = peer("torchqmet"), *((5, 10) if args.quick else (None, 1000))
    flat = [
        (shape, size, 2, 0.0, 20) for size in (128, 16) for shape in ("symmetric", "asymmetric")
    ]
    other = [("asymmetric", 128, dim, 0.0, 5) for dim in (3, 5, 8)]
    other.append(("asymmetric", 128, 2, 0.02, 5))
    ours = {
        "Polyhedral": PolyhedralNorm,
        "Deep": DeepNorm,
        "Wide": partial(WideNorm, component_size=4),
    }
    columns = (
        "hulls",
        "floor",
        *ours,
        "torchqmet's best",
        "its setting",
        "time: Polyhedral, torchqmet",
    )
    table("Median (mean) test MSE at level 1", "shape, k, dim, noise", *columns)
    for case in [("asymmetric", 16, 2, 0.0, 1)] if args.quick else flat + other:
        shape, size, dim, noise, count = case
        make = partial(hull, shape, size, dim=dim, noise=noise)
        seeds = range(40, 40 + count)
        hulls = [make(seed) for seed in seeds]
        heads = list(ours.values())[: 1 if case in flat else None]
        results = [score(partial(fit_ours, head, steps, args.device), hulls) for head in heads]
        cells = [f"{error:.1e} ({mean:.0e})" for error, _, mean in results]
        cells += [""] * (len(ours) - len(heads))
        theirs = ["", "", f"{results[0][1]:.2f} s"]
        if torchqmet:
            fits = peer_fits(torchqmet, shape, peer_steps, args.device)
            tuning = TUNING_SEEDS[: 1 + count // 10]
            name, error, seconds, mean = best_of_peer(fits, make, seeds, tuning)
            theirs = [f"{error:.1e} ({mean:.0e})", name, f"{theirs[2]}, {seconds:.2f} s"]
        least = f"{statistics.median(map(floor, hulls)):.1e}"
        row(f"{shape}, {size}, {dim}, {noise:g}", count, least, *cells, *theirs)


if __name__ == "__main__":
    main()
