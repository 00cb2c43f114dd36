"""Does NormBudget need tuning? Its defaults over a grid, beside the best fixed rate."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch

from benchmarks.digits import MODELS, Classifier, batches, silent_trainer
from benchmarks.timing import geometric_mean, parser, row, table
from torch_normnets.callbacks import NormBudget

SHARES = (0.3, 0.5, 0.8)
RATES = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


def trained(
    device: str, steps: int, name: str, optimizer: str, scale: float, *budget: NormBudget
) -> Classifier:
    model = Classifier(name, optimizer, scale)
    silent_trainer(*budget, accelerator=device).fit(model, batches(steps))
    return model


def norm(model: Classifier) -> float:
    return torch.cat([weight.flatten() for weight in model.weights()]).norm().item()


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    steps, names, scales = (1000, list(MODELS), (1, 1e-3, 1e3))
    if args.quick:
        steps, names, scales = 5, names[:1], (1,)
    table(
        f"NormBudget after {steps:,} steps on digits. Budgets are shares of the free run's norm.",
        *("model", "budget", "worst miss over loss scales", "loss"),
        *("best fixed rate", "its miss", "its loss"),
    )
    train = partial(trained, args.device, steps)
    misses, loss_ratios, unchanged = [], [], []
    for name, optimizer in product(names, ("SGD", "Adam")):
        free = train(name, optimizer, 1)
        idle = train(name, optimizer, 1, NormBudget(1.01 * norm(free)))
        unchanged.append(all(map(torch.equal, free.parameters(), idle.parameters())))
        for share in SHARES:
            limit = share * norm(free)
            ours = [train(name, optimizer, scale, NormBudget(limit)) for scale in scales]
            misses += [abs(norm(model) / limit - 1) for model in ours]
            # Rates are swept at scale 1 only: the best for another scale is a multiple of this one.
            swept = {lr: train(name, optimizer, 1, NormBudget(limit, lr=lr)) for lr in RATES}
            kept = {lr: model.loss() for lr, model in swept.items() if norm(model) <= 1.01 * limit}
            best = ["none keeps the budget", "", ""]
            if kept:
                rate = min(kept, key=kept.__getitem__)
                loss_ratios.append(ours[0].loss() / kept[rate])
                best = [f"{rate:g}", f"{norm(swept[rate]) / limit - 1:+.2%}", f"{kept[rate]:.4f}"]
            worst = f"{max(misses[-len(scales) :]):.2%}"
            row(f"{name}, {optimizer}", share, worst, f"{ours[0].loss():.4f}", *best)
    print(f"\nWithin 1% of the budget: {sum(miss <= 0.01 for miss in misses)} of {len(misses)}.")
    print(f"Bit for bit unchanged by a budget 1% above need: {sum(unchanged)} of {len(unchanged)}.")
    if loss_ratios:
        mean, worst = geometric_mean(loss_ratios), max(loss_ratios)
        print(f"Loss over the best fixed rate's: {mean:.3f} in the mean, {worst:.3f} at worst.")


if __name__ == "__main__":
    main()
