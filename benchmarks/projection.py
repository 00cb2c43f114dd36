"""The cost of MaxNorm beside the two usual hooks, and that of the other sets."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from benchmarks.operations import Still
from benchmarks.timing import ms, parser, race, row, table
from torch_normnets import constraints
from torch_normnets.callbacks import MaxNorm, Projection


def layers(shapes: Sequence[tuple[int, int]], share: float, device: str) -> nn.ModuleList:
    """Units of length 0.5, and a share of them of length 2."""
    model = nn.ModuleList(nn.Linear(i, o, bias=False, device=device) for o, i in shapes)
    for weight in model.parameters():
        lengths = torch.where(torch.rand(len(weight), 1, device=device) < share, 2, 0.5)
        weight.data = nn.functional.normalize(weight.data) * lengths
    return model


def attached(model: nn.Module, callback: MaxNorm | Projection) -> Callable[[], None]:
    """All that the callback does for one step, without the step."""
    optimizer, weights = Still(model.parameters()), list(model.parameters())
    originals = [weight.detach().clone() for weight in weights]
    weights[0].grad = torch.zeros_like(weights[0])
    callback.attach(model, optimizer)
    torch._foreach_copy_(weights, originals)
    return optimizer.step


def in_place(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        weight.renorm_(2, 0, 1.0)


def usual_hook(weights: Sequence[Tensor]) -> None:
    for weight in weights:
        weight.copy_(torch.renorm(weight, 2, 0, 1.0))


@torch.no_grad()
def max_norm(name: str, shapes: Sequence[tuple[int, int]], share: float, device: str) -> None:
    model = layers(shapes, share, device)
    weights = list(model.parameters())
    originals = [weight.clone() for weight in weights]
    idle = Still(weights)  # every contender pays for the call of an optimizer's step
    *times, read = race(
        attached(model, MaxNorm(1.0)),
        lambda: (idle.step(), in_place(weights)),
        lambda: (idle.step(), usual_hook(weights)),
        lambda: [weight.sum() for weight in weights],
        before=lambda: torch._foreach_copy_(weights, originals),
        seconds=1.5,
    )
    row(
        name,
        f"{share:.0%}",
        *map(ms, times),
        f"{times[0] / times[1]:.2f}",
        f"{times[0] / read:.1f}",
    )


@torch.no_grad()
def every_set(shapes: Sequence[tuple[int, int]], device: str) -> None:
    labels = [f"{rows:,} × {columns:,}" for rows, columns in shapes]
    table("One step with all units outside: time (reads of the weights)", "set", *labels)
    sets = [constraints.Ball(1.0, p) for p in (2, 1, torch.inf)]
    sets += [constraints.Sphere(1.0), constraints.Shell(0.5, 1), constraints.NonNegative()]
    sets += [constraints.Simplex(), constraints.SpectralBall(1.0), constraints.Orthogonal()]
    sets += [constraints.Sparse(5), constraints.LowRank(5), constraints.Rotation()]
    sets += [constraints.PositiveSemidefinite()]

    def cell(onto: constraints.ConstraintSet, shape: tuple[int, int]) -> str:
        if onto.is_square and shape[0] != shape[1]:
            return ""
        model = layers([shape], 1.0, device)
        weight, original = model[0].weight, model[0].weight.clone()
        ours, read = race(
            attached(model, Projection(onto)), weight.sum, before=lambda: weight.copy_(original)
        )
        return f"{ms(ours)} ({ours / read:,.0f})"

    for onto in sets:
        row(onto, *(cell(onto, shape) for shape in shapes))


def main(argv: Sequence[str] | None = None) -> None:
    args = parser(__doc__).parse_args(argv)
    torch.manual_seed(0)
    cases = {
        "24 of 1024 × 1024": [(1024, 1024)] * 24,
        "200 of 64 × 64": [(64, 64)] * 200,
        "200 of mixed shapes": [(8 + i % 90, 16 + 7 * i % 110) for i in range(200)],
        "1 of 250,000 × 100": [(250_000, 100)],
    }
    columns = (
        "MaxNorm",
        "`renorm_`",
        "`copy_(renorm)`",
        "ours over `renorm_`",
        "reads of the weights",
    )
    table("Max-norm after one step", "tensors", "units too long", *columns)
    for name, shapes in ({"tiny": [(4, 4)]} if args.quick else cases).items():
        for share in (0.05, 1.0):
            max_norm(name, shapes, share, args.device)
    every_set([(8, 8)] if args.quick else [(60, 60), (1000, 1000), (10_000, 1000)], args.device)


if __name__ == "__main__":
    main()
