"""Does NormBudget reach the constrained optimum under Adam? Projected SGD is the reference."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.digits import Classifier, batches
from benchmarks.timing import geometric_mean, parser, row, table
from torch_normnets.callbacks import MaxNorm, NormBudget

LIMITS = {
    "global 8": {"max_value": 8.0, "per": "global"},
    "1.5 for each unit": {"max_value": 1.5, "per": "unit"},
    "L1, global 100": {"max_value": 100.0, "per": "global", "p": 1},
    "L1, 4 for each unit": {"max_value": 4.0, "per": "unit", "p": 1},
}
RATES = {"SGD": (0.02, 0.05, 0.2), "Adam": (3e-3, 1e-2, 3e-2)}


class Result(NamedTuple):
    loss: float
    zeros: float
    """The share of the weights that are zero."""
    excess: float
    """The most that a norm was over the limit after any step, once all had been inside."""
    inside_from: float


def best(name: str, limit: dict, kind: type, method: str, steps: int, device: str) -> Result:
    """The lowest loss over the optimizer's rates, with the worst excess of any."""
    runs = [trained(name, limit, kind, method, lr, steps, device) for lr in RATES[method]]
    return min(runs)._replace(excess=max(run.excess for run in runs))


def trained(
    name: str, limit: dict, kind: type, method: str, lr: float, steps: int, device: str
) -> Result:
    """The rate falls to zero, so that noise does not count."""
    model = Classifier(name).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    if method == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    schedule, ratios = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), []
    with kind(**limit).attach(model, optimizer, steps=steps):
        for batch in batches(steps, 256):
            optimizer.zero_grad()
            model.training_step([part.to(device) for part in batch], 0).backward()
            optimizer.step()
            schedule.step()
            ratios.append(largest_norm(model, limit) / limit["max_value"])
    first = next((t for t, ratio in enumerate(ratios) if ratio <= 1 + 1e-6), math.inf)
    # As the rate vanishes, projection leaves dust where it had zeros. That counts in its favour.
    sizes = nn.utils.parameters_to_vector(model.weights()).abs()
    zeros = (sizes <= (0 if kind is NormBudget else 1e-5)).float().mean().item()
    excess = max(ratios[min(first, steps - 1) :]) - 1
    return Result(model.cpu().loss(), zeros, excess, first / steps)


def largest_norm(model: Classifier, limit: dict) -> float:
    p = limit.get("p", 2)
    units = torch.cat([weight.flatten(1).double().norm(p, dim=1) for weight in model.weights()])
    return (units.max() if limit["per"] == "unit" else units.norm(p)).item()


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    steps, names = (5, ["MLP"]) if args.quick else (1500, ["linear", "MLP", "CNN"])
    table(
        f"Training loss on digits after {steps:,} steps, and for L1 the share of zeros.",
        *(
            "model",
            "limit",
            "projected SGD",
            "projected Adam",
            "NormBudget, Adam",
            "ratio",
        ),
    )
    results = []
    for name, (label, limit) in product(names, LIMITS.items()):
        methods = (MaxNorm, "SGD"), (MaxNorm, "Adam"), (NormBudget, "Adam")
        sgd, adam, ours = (best(name, limit, *method, steps, args.device) for method in methods)
        cells = [
            f"{r.loss:.3f}" + (f", {r.zeros:.0%}" if "p" in limit else "")
            for r in (sgd, adam, ours)
        ]
        row(name, label, *cells, f"{ours.loss / sgd.loss:.2f}")
        results.append((ours.loss / sgd.loss, ours.excess, ours.inside_from))
    ratios, excesses, starts = zip(*results, strict=True)
    print(f"\nLoss over projected SGD's: {geometric_mean(ratios):.3f}, at worst {max(ratios):.3f}.")
    print(f"Inside after {max(starts):.1%} of a run at most, then over by {max(excesses):.0e}.")


if __name__ == "__main__":
    main()
