"""Does Projection find the best weights within each set, under any optimizer?"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from benchmarks.timing import parser, row, table
from torch_normnets import constrain
from torch_normnets.constraints import (
    Ball,
    Box,
    ConstraintSet,
    LowRank,
    NonNegative,
    Orthogonal,
    PositiveSemidefinite,
    Rotation,
    Shell,
    Simplex,
    Sparse,
    SpectralBall,
    Sphere,
)

SETS = (
    Ball(1.0),
    Ball(2.0, p=1),
    Box(-0.3, 0.3),
    NonNegative(),
    Simplex(),
    SpectralBall(1.0),
    PositiveSemidefinite(),
    Sphere(1.0),
    Orthogonal(),
    Rotation(),
    Shell(4.0, 5.0),
    LowRank(3),
    Sparse(3),
)
SIZE, SAMPLES, BATCH = 12, 256, 16
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], Sequence[float]]] = {
    "Adam": (torch.optim.Adam, (0.01, 0.05)),
    "RMSprop": (torch.optim.RMSprop, (0.01, 0.05)),
}
if hasattr(torch.optim, "Muon"):
    OPTIMIZERS["Muon"] = partial(torch.optim.Muon, weight_decay=0), (0.03, 0.15)
SGD = partial(torch.optim.SGD, momentum=0.5), (0.01, 0.05)


def problem(seed: int) -> tuple[Tensor, Tensor]:
    """Least squares, on correlated inputs whose sizes span a factor of ten."""
    torch.manual_seed(seed)
    mixing = torch.eye(SIZE) + 0.15 * torch.randn(SIZE, SIZE)
    x = torch.randn(SAMPLES, SIZE) @ mixing * torch.logspace(-0.5, 0.5, SIZE)
    return x, x @ torch.randn(SIZE, SIZE) / 2 + 0.3 * torch.randn(SAMPLES, SIZE)


def trained(
    onto: ConstraintSet, make: Callable, tangent: bool | None, seed: int, batch: int, steps: int
) -> float:
    """The loss on all samples, after a run whose learning rate falls to zero."""
    x, y = problem(seed)
    layer = nn.Linear(SIZE, SIZE, bias=False)
    optimizer = make(layer.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    with constrain(layer, optimizer, onto, tangent=tangent):
        for _ in range(steps):
            rows = torch.randperm(SAMPLES)[:batch]
            optimizer.zero_grad()
            (layer(x[rows]) - y[rows]).square().mean().backward()
            optimizer.step()
            schedule.step()
    return (layer(x) - y).square().mean().item()


def best(onto: ConstraintSet, method: tuple, *run: object) -> float:
    make, rates = method
    losses = [trained(onto, partial(make, lr=lr), *run) for lr in rates]
    return min(loss if math.isfinite(loss) else math.inf for loss in losses)


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    args = options.parse_args(argv)
    torch.set_num_threads(1)
    sets, steps = (SETS[:2], 2) if args.quick else (SETS, 1500)
    table(
        f"Loss over projected SGD's: the worst of {len(args.seeds)} problems, each with full "
        f"batches and batches of {BATCH}. Projection alone is in brackets.",
        "set",
        *OPTIMIZERS,
    )
    for onto in sets:
        runs = [(seed, batch, steps) for seed, batch in product(args.seeds, (SAMPLES, BATCH))]
        references = [best(onto, SGD, False, *run) for run in runs]
        cells = []
        for method in OPTIMIZERS.values():
            ours, alone = (
                max(
                    best(onto, method, t, *run) / x for run, x in zip(runs, references, strict=True)
                )
                for t in (None, False)
            )
            cells.append(f"{ours:.3f} ({alone:.2f})")
        row(f"`{onto}`", *cells)


if __name__ == "__main__":
    main()
