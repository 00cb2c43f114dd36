"""Three experiments on the published 2D results."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from torch_normnets import DeepNorm, Norm, PolyhedralNorm, WideNorm, check_axioms
from torch_normnets.baselines import MLP
from torch_normnets.tasks import fit_norm

if __package__:
    from examples.hull_study import LEVELS, SHAPES, hull, mse
else:  # run as a script, beside that file
    from hull_study import LEVELS, SHAPES, hull, mse

Table = dict[str, list[float]]


class PaperWideNorm(Norm):
    """The paper's asymmetric form: ‖|Wᵢ| [relu(x), relu(−x)]‖₂. It is monotone in each orthant."""

    def __init__(self, in_features: int, *, components: int = 32, component_size: int = 4) -> None:
        super().__init__(in_features, components=components, pooling="maxmean")
        self.mixing = nn.Parameter(torch.rand(components, component_size, 2 * in_features) ** 3)

    def components(self, z: Tensor) -> Tensor:
        parts = torch.cat([z, -z], -1).relu()
        return torch.einsum("csf,...f->...cs", self.mixing.abs(), parts).norm(dim=-1)


def fitted(make: Callable[[int], nn.Module], shape: str, seed: int, **options: object) -> nn.Module:
    torch.manual_seed(seed)
    head = make(2).to(options.pop("dtype", torch.float64))
    return fit_norm(head, *hull(shape, 128, seed).train, **options)


def why_wide_norms_were_poor(seeds: Sequence[int], steps: int | None) -> Table:
    wide = partial(WideNorm, component_size=4)
    variants = {
        "paper's form, 32 × 4": PaperWideNorm,
        "paper's form, 128 × 8": partial(PaperWideNorm, components=128, component_size=8),
        "ours, 32 × 4": wide,
        "ours, max pooling": partial(wide, pooling="max"),
        "ours, mean pooling": partial(wide, pooling="mean"),
        "ours, 2 × 4": partial(wide, components=2),
        "ours, 8 × 4": partial(wide, components=8),
        "ours, 32 × 32": partial(wide, component_size=32),
    }
    options = {"steps": steps, "polytopes": False}
    return {
        name: [
            statistics.median(
                mse(fitted(make, shape, seed, **options), hull(shape, 128, seed).test[0])
                for seed in seeds
            )
            for shape in SHAPES
        ]
        for name, make in variants.items()
    }


class PeekAtTest(Callback):
    """The published protocol, which we do not use: remember the best error on the test points."""

    def __init__(self, points: Tensor) -> None:
        self.points, self.best = points, float("inf")

    def on_train_batch_end(self, trainer: object, task: nn.Module, *_: object) -> None:
        self.best = min(self.best, mse(task, self.points))


def where_tiny_errors_come_from(seeds: Sequence[int], steps: int | None) -> Table:
    adam = {"steps": steps, "polish": 0, "polytopes": False, "dtype": torch.float32}
    nine = list(product((16, 48, 96), (2, 3, 4)))

    def errors(shape: str, seed: int) -> dict[str, float]:
        data = hull(shape, 128, seed)
        peeks = [PeekAtTest(data.test[0]) for _ in nine]
        heads = [
            fitted(
                partial(DeepNorm, hidden=(width,) * depth), shape, seed, **adam, callbacks=[peek]
            )
            for (width, depth), peek in zip(nine, peeks, strict=True)
        ]
        deep, middle = partial(DeepNorm, hidden=(48,) * 3), nine.index((48, 3))
        double = {**adam, "dtype": torch.float64}
        polished = fitted(deep, shape, seed, steps=steps, polytopes=False)
        x, label = data.train
        return {
            "Deep Norm, Adam, float32": mse(heads[middle], data.test[0]),
            "+ best step on the test points": peeks[middle].best,
            "+ best of nine sizes on them": min(peek.best for peek in peeks),
            "Adam, float64": mse(fitted(deep, shape, seed, **double), data.test[0]),
            "+ L-BFGS": mse(polished, data.test[0]),
            "  the same, on its training points": mse(polished, x / label[:, None]),
            "+ labels from the polytope search": mse(
                fitted(deep, shape, seed, steps=steps), data.test[0]
            ),
            "the search itself, float32": mse(
                fitted(PolyhedralNorm, shape, seed, steps=steps, dtype=torch.float32), data.test[0]
            ),
        }

    found = [[errors(shape, seed) for seed in seeds] for shape in SHAPES]
    return {
        name: [statistics.median(e[name] for e in runs) for runs in found] for name in found[0][0]
    }


def was_the_mlp_under_tuned(seeds: Sequence[int], steps: int | None) -> Table:
    """Sizes and rates are chosen on the validation points of a hull that is not reported."""
    rows = {}
    for name, kind in (("MLP", MLP), ("Deep Norm", DeepNorm)):

        def fit(shape: str, seed: int, hidden: tuple, lr: float, kind: type = kind) -> nn.Module:
            make = partial(kind, hidden=hidden)
            return fitted(make, shape, seed, lr=lr, steps=steps, polytopes=False)

        grid = product([(128,), (64, 64), (64, 64, 64)], [3e-3, 1e-2, 3e-2])
        validation = hull("asymmetric", 128, 100).val[0]
        best = min(grid, key=lambda choice: mse(fit("asymmetric", 100, *choice), validation))
        for shape in SHAPES:
            results = []
            for seed in seeds:
                head, points = fit(shape, seed, *best), hull(shape, 128, seed).test[0]
                broken = check_axioms(head).results["triangle"].rate
                results.append([*(mse(head, points, level) for level in (*LEVELS, 3.0)), broken])
            label = f"{name} {best[0]}, lr {best[1]:g}: {shape}"
            rows[label] = [statistics.median(column) for column in zip(*results, strict=True)]
    return rows


QUESTIONS = {
    1: (why_wide_norms_were_poor, SHAPES),
    2: (where_tiny_errors_come_from, SHAPES),
    3: (
        was_the_mlp_under_tuned,
        ("level 0.5", "level 1", "level 1.5", "level 3", "triangles broken"),
    ),
}


def main(argv: Sequence[str] | None = None) -> dict[int, Table]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--questions",
        type=int,
        nargs="+",
        choices=QUESTIONS,
        default=[*QUESTIONS],
        help="to answer",
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22], help="of the hulls")
    parser.add_argument("--steps", type=int, help="None takes those of fit_norm")
    args = parser.parse_args(argv)
    answers = {}
    for number in args.questions:
        experiment, columns = QUESTIONS[number]
        answers[number] = experiment(args.seeds, args.steps)
        print(f"\n{experiment.__name__.replace('_', ' ').capitalize()}: median test MSE, k = 128\n")
        print("| | " + " | ".join(columns) + " |\n" + "| --- " * (len(columns) + 1) + "|")
        for name, values in answers[number].items():
            print(
                f"| {name} | " + " | ".join(f"{value:.0e}" for value in values) + " |", flush=True
            )
    return answers


if __name__ == "__main__":
    main()
