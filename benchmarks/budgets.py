"""Does NormBudget reach the constrained optimum under Adam? Projected SGD is the reference."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.digits import IMAGES, LABELS, MODELS
from benchmarks.timing import geometric_mean, parser, row, table
from torch_normnets.callbacks import MaxNorm, NormBudget

RATES = {"SGD": (0.02, 0.05, 0.2), "Adam": (3e-3, 1e-2, 3e-2)}


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    x: Tensor
    y: Tensor
    loss: Callable[[Tensor, Tensor], Tensor]
    limits: dict[tuple[int, str], tuple[float, ...]]
    """For each p and `per`, from tight to loose."""


def regressor() -> nn.Module:
    layers = [nn.Linear(*sizes) for sizes in pairwise([10, 48, 48, 1])]
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


def friedman() -> tuple[Tensor, Tensor]:
    """Friedman's first function (1991), with noise, at unit variance."""
    generator = torch.Generator().manual_seed(0)
    u = torch.rand(10, 2000, generator=generator)
    y = 10 * (math.pi * u[0] * u[1]).sin() + 20 * (u[2] - 0.5) ** 2 + 10 * u[3] + 5 * u[4]
    y += torch.randn(2000, generator=generator)
    return (u.T - 0.5) * 12**0.5, ((y - y.mean()) / y.std())[:, None]


DIGITS = IMAGES, LABELS, nn.functional.cross_entropy
ON_DIGITS = {
    (2, "global"): (6, 9, 14),
    (2, "unit"): (1, 2),
    (1, "global"): (50, 100, 250),
    (1, "unit"): (4,),
}
ON_FRIEDMAN = {
    (2, "global"): (2, 3, 5),
    (2, "unit"): (0.4, 1),
    (1, "global"): (8, 20, 60),
    (1, "unit"): (2,),
}
TASKS = {
    **{f"digits, {name}": Task(model, *DIGITS, ON_DIGITS) for name, model in MODELS.items()},
    "regression, MLP": Task(regressor, *friedman(), nn.functional.mse_loss, ON_FRIEDMAN),
}


class Result(NamedTuple):
    loss: float
    zeros: float
    """The share of the weights that are zero."""
    dust: float
    """The share up to 1e-5. As the rate vanishes, noise leaves such dust in place of zeros."""
    excess: float
    """The most that a norm was over the limit after any step, once all had been inside."""
    inside_from: float


def best(task: Task, limit: dict, kind: type, method: str, steps: int, device: str) -> Result:
    """The lowest loss over the optimizer's rates, with the worst excess of any."""
    runs = [trained(task, limit, kind, method, lr, steps, device) for lr in RATES[method]]
    runs = [run for run in runs if math.isfinite(run.loss)]
    return min(runs)._replace(excess=max(run.excess for run in runs))


def trained(
    task: Task, limit: dict, kind: type, method: str, lr: float, steps: int, device: str
) -> Result:
    """The rate falls to zero, so that noise does not count."""
    torch.manual_seed(1)
    model, x, y = task.model().to(device), task.x.to(device), task.y.to(device)
    weights = [p.detach() for p in model.parameters() if p.ndim > 1]
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    if method == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    schedule, ratios = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), []
    with kind(**limit).attach(model, optimizer, steps=steps):
        for rows in torch.randint(len(x), (steps, 256)):
            optimizer.zero_grad()
            task.loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
            ratios.append(largest_norm(weights, limit) / limit["max_value"])
    first = next((t for t, ratio in enumerate(ratios) if ratio <= 1 + 1e-6), math.inf)
    sizes = nn.utils.parameters_to_vector(weights).abs()
    zeros, dust = ((sizes <= most).float().mean().item() for most in (0, 1e-5))
    excess = max(ratios[min(first, steps - 1) :]) - 1
    return Result(task.loss(model(x), y).item(), zeros, dust, excess, first / steps)


def largest_norm(weights: Sequence[Tensor], limit: dict) -> float:
    units = torch.cat([weight.flatten(1).double().norm(limit["p"], dim=1) for weight in weights])
    return (units.max() if limit["per"] == "unit" else units.norm(limit["p"])).item()


def cell(result: Result, p: int) -> str:
    zeros = f", {result.zeros:.0%} ({result.dust:.0%})" if p == 1 else ""
    return f"{result.loss:.3g}{zeros}"


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("--tasks", nargs="+", choices=TASKS, default=[*TASKS])
    args = options.parse_args(argv)
    torch.set_num_threads(1)
    steps, names = (2, args.tasks[:1]) if args.quick else (1500, args.tasks)
    table(
        f"Training loss after {steps:,} steps, and for L1 the share of zeros (and up to 1e-5).",
        *("task", "limit", "projected SGD", "projected Adam", "NormBudget, Adam", "ratio"),
    )
    results = []
    for name, kind in product(names, ON_DIGITS):
        for value in TASKS[name].limits[kind]:
            limit = {"max_value": value, "p": kind[0], "per": kind[1]}
            methods = (MaxNorm, "SGD"), (MaxNorm, "Adam"), (NormBudget, "Adam")
            sgd, adam, ours = (best(TASKS[name], limit, *m, steps, args.device) for m in methods)
            cells = [cell(result, kind[0]) for result in (sgd, adam, ours)]
            row(name, f"L{kind[0]}, {kind[1]}, {value}", *cells, f"{ours.loss / sgd.loss:.2f}")
            results.append((ours.loss / sgd.loss, ours.excess, ours.inside_from))
    ratios, excesses, starts = zip(*results, strict=True)
    print(f"\nLoss over projected SGD's: {geometric_mean(ratios):.3f}, at worst {max(ratios):.3f}.")
    print(f"Inside after {max(starts):.1%} of a run at most, then over by {max(excesses):.0e}.")


if __name__ == "__main__":
    main()
