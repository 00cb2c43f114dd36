"""How well each head learns from its default start when costs come in different units."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor, nn

import torch_normnets as tn
from benchmarks.timing import geometric_mean, parser, peer, row, table

FEATURES, BATCH, HELD_OUT = 64, 128, 4096
UNITS = (0.1, 1, 10, 100, 1000)
Make = Callable[[int], nn.Module]


def hills(x: Tensor, y: Tensor) -> Tensor:
    """The way, with a wind, plus the climb."""
    heights = [(2 * p[:, 0]).sin() + p[:, 1] * p[:, 2] for p in (x, y)]
    return (y - x).norm(dim=1) + 0.5 * (y - x)[:, 3] + 1.5 * (heights[1] - heights[0]).relu()


def machines(x: Tensor, y: Tensor) -> Tensor:
    """The time until the slowest of six joints arrives, each three times as slow one way."""
    mixing = torch.randn(x.shape[1], 6, generator=torch.Generator().manual_seed(0)).to(x)
    step = (y @ mixing).tanh() - (x @ mixing).tanh()
    return torch.maximum(3 * step, -step).amax(1)


def tariffs(x: Tensor, y: Tensor) -> Tensor:
    """Prices of buying and selling eight goods, with a discount for bulk and 10% of noise."""
    prices = torch.linspace(0.5, 2, x.shape[1], device=x.device)
    total = ((y - x).relu() * prices + 0.2 * (x - y).relu()).sum(1) ** 0.7
    return total * (1 + 0.1 * torch.randn_like(total))


PROBLEMS = {"hills": (4, hills), "machines": (6, machines), "tariffs": (8, tariffs)}
"""The gain's form and speed were tried out on the first."""

OURS: dict[str, Make] = {
    "IQE": tn.IQE,
    "PQE": tn.PQE,
    "MRN": partial(tn.MRN, hidden=176),
    "Deep": lambda n: tn.NormDistance(tn.DeepNorm(n)),
    "Wide": lambda n: tn.NormDistance(tn.WideNorm(n)),
}


def theirs(torchqmet: ModuleType | None) -> dict[str, Make]:
    """With its own defaults, at our sizes."""
    if torchqmet is None:
        return {}
    return {
        "IQE": torchqmet.IQE,
        "PQE": torchqmet.PQE,
        "MRN": torchqmet.MRNFixed,
        "Deep": lambda n: torchqmet.DeepNorm(n, 64),
        "Wide": lambda n: torchqmet.WideNorm(n, 32),
    }


def error(
    make: Make,
    problem: str,
    unit: float,
    *,
    steps: int = 1000,
    seed: int = 0,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
    device: str = "cpu",
    features: int = FEATURES,
) -> float:
    """The squared error on fresh pairs over the variance of their costs, whose mean is `unit`."""
    torch.manual_seed(seed)
    dimensions, cost_of = PROBLEMS[problem]
    points = 2 * torch.rand(2, steps * BATCH + HELD_OUT, dimensions).to(device) - 1
    cost = cost_of(*points)
    cost *= unit / cost.mean()
    encoder = nn.Sequential(nn.Linear(dimensions, 64), nn.ReLU(), nn.Linear(64, features))
    head = make(features)
    parameters = nn.ModuleList([encoder, head]).to(device).parameters()
    # Not fused, which would hide each step from the clamps of torchqmet's norms.
    stepper = (optimizer or partial(torch.optim.Adam, lr=1e-3))(parameters)

    def loss(rows: slice) -> Tensor:
        return (head(*encoder(points[:, rows])) - cost[rows]).square().mean()

    for first in range(0, steps * BATCH, BATCH):
        stepper.zero_grad()
        loss(slice(first, first + BATCH)).backward()
        stepper.step()
    with torch.no_grad():
        return (loss(slice(-HELD_OUT, None)) / cost.var()).item()


def other_optimizers(names: Sequence[str], steps: int, device: str) -> None:
    """The same loss under plain SGD, and under Adam at higher rates."""
    momentum = partial(torch.optim.SGD, momentum=0.9)
    settings = {
        "SGD 1e-2, unit 1": (partial(momentum, lr=1e-2), 1),
        "SGD 1e-3, unit 20": (partial(momentum, lr=1e-3), 20),
        "SGD 1e-6, unit 1,000": (partial(momentum, lr=1e-6), 1000),
        "Adam 1e-2, unit 20": (partial(torch.optim.Adam, lr=1e-2), 20),
        "Adam 3e-2, unit 20": (partial(torch.optim.Adam, lr=3e-2), 20),
    }
    table("tariffs: the same error, and in brackets with the gain frozen", "head", *settings)
    for name in names:
        cells = []
        for optimizer, unit in settings.values():
            run = partial(error, problem="tariffs", unit=unit, steps=steps, device=device)
            learned = run(OURS[name], optimizer=optimizer)
            frozen = run(partial(with_frozen_gain, OURS[name]), optimizer=optimizer)
            cells.append(f"{learned:.2f} ({frozen:.2f})")
        row(name, *cells)


def with_frozen_gain(make: Make, features: int) -> nn.Module:
    head = make(features)
    getattr(head, "norm", head).gain_terms.requires_grad_(False)
    return head


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--problems", nargs="*", choices=PROBLEMS, default=PROBLEMS)
    options.add_argument("--heads", nargs="+", choices=OURS, default=OURS)
    options.add_argument("--seed", type=int, default=0)
    args = options.parse_args(argv)
    peers, ratios = theirs(peer("torchqmet")), []
    units, steps = (UNITS[:1], 1) if args.quick else (UNITS, 1000)
    for problem in args.problems:
        title = f"{problem}: squared error over variance, with torchqmet's in brackets"
        table(title, "head", *(f"unit {unit:,}" for unit in units), "largest over smallest")
        run = partial(error, problem=problem, steps=steps, seed=args.seed, device=args.device)
        for name in args.heads:
            ours = [run(OURS[name], unit=unit) for unit in units]
            cells = [f"{value:.4f}" for value in ours]
            if peers:
                others = [run(peers[name], unit=unit) for unit in units]
                ratios += [a / b for a, b in zip(ours, others, strict=True)]
                cells = [f"{cell} ({b:.4f})" for cell, b in zip(cells, others, strict=True)]
            row(name, *cells, f"{max(ours) / min(ours):.1f}x")
    other_optimizers([n for n in args.heads if n in ("IQE", "PQE")], steps, args.device)
    if ratios:
        print(
            f"\nOur error over torchqmet's: {geometric_mean(ratios):.2f} in the geometric mean, "
            f"{max(ratios):.2f} at worst, and above 1 in {sum(r > 1 for r in ratios)} of "
            f"{len(ratios)} cells."
        )


if __name__ == "__main__":
    main()
