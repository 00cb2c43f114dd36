"""The two-dimensional study of Pitis et al. (2020): four shapes, two sizes and six models.

Every model learns by gradient from the same labels. The polytope search, which trains nothing, has
a column of its own.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from tqdm import tqdm

from torch_normnets import DeepNorm, MahalanobisNorm, PolyhedralNorm, WideNorm
from torch_normnets.baselines import MLP
from torch_normnets.datamodules import HullDataModule
from torch_normnets.diagnostics import ContourRow, contour_figure
from torch_normnets.tasks import fit_norm, fit_polytope

SHAPES = ("square", "diamond", "symmetric", "asymmetric")
LEVELS = (0.5, 1.0, 1.5)
MODELS = {
    "Mahalanobis": MahalanobisNorm,
    "Deep": DeepNorm,
    "Wide asymmetric": partial(WideNorm, component_size=4),
    "Wide symmetric": partial(WideNorm, component_size=4, symmetric=True),
    "Polyhedral": PolyhedralNorm,
    "MLP": MLP,
}
SEARCH = "polytope search"


def hull(shape: str, size: int, seed: int, **options: object) -> HullDataModule:
    return HullDataModule(shape, train_size=size, seed=seed, dtype=torch.float64, **options)


@torch.no_grad()
def mse(head: nn.Module, points: torch.Tensor, level: float = 1.0) -> float:
    """The error on boundary points scaled to `level`."""
    return (head(level * points.to(next(head.parameters()))) - level).square().mean().item()


def spread(errors: Sequence[float]) -> str:
    return f"{statistics.median(errors):.0e} ({max(errors):.0e})"


def main(argv: Sequence[str] | None = None) -> dict[tuple, list[float]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=Path("outputs/hull_study"), help="for figures, tables and logs"
    )
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[*range(20, 25)], help="of the hulls"
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES, help="of the hulls")
    parser.add_argument("--sizes", type=int, nargs="+", default=(16, 128), help="training points")
    parser.add_argument("--steps", type=int, help="None takes those of fit_norm")
    args = parser.parse_args(argv)

    errors, rows = defaultdict(list), defaultdict(list)
    cases = list(product(args.seeds, args.sizes, args.shapes))
    with tqdm(total=len(cases) * len(MODELS), unit="fit") as progress:
        for seed, size, shape in cases:
            data, heads = hull(shape, size, seed), {}
            for name, make in MODELS.items():
                progress.set_description(f"seed {seed}, {shape}, k = {size}, {name}")
                torch.manual_seed(seed)
                run = f"{shape}_{size}/{name}", f"seed_{seed}"
                logger = TensorBoardLogger(args.out / "tensorboard", *run, default_hp_metric=False)
                head = heads[name] = make(2, dtype=torch.float64)
                options = {"logger": logger, "log_every_n_steps": 10}
                fit_norm(head, *data.train, steps=args.steps, polytopes=False, **options)
                for level in LEVELS:
                    errors[level, shape, size, name].append(mse(head, data.test[0], level))
                    logger.log_metrics(
                        {f"test_mse/{level}": errors[level, shape, size, name][-1]}, 0
                    )
                logger.finalize("success")
                progress.update()
            found = fit_polytope(*data.train)
            for level in LEVELS:
                errors[level, shape, size, SEARCH].append(mse(found, data.test[0], level))
            if seed == args.seeds[0]:
                rows[size].append(ContourRow(heads, data.true_norm, data.train[0], shape))

    for size, figure_rows in rows.items():
        figure = contour_figure(figure_rows)
        for kind in ("png", "pdf"):
            figure.savefig(args.out / f"contours_k{size}.{kind}", dpi=130)
    tables = {
        "Test MSE": {name: (1.0, name) for name in (*MODELS, SEARCH)},
        # A norm's error at another level is that at level 1 times the level squared.
        "The MLP away from its training points": {f"level {x}": (x, "MLP") for x in LEVELS},
    }
    lines = []
    for title, columns in tables.items():
        lines += [f"\n{title}: median (worst) over {len(args.seeds)} seeds\n"]
        lines += [f"| shape, k | {' | '.join(columns)} |", "| --- " * (len(columns) + 1) + "|"]
        for shape, size in product(args.shapes, args.sizes):
            cells = [spread(errors[level, shape, size, name]) for level, name in columns.values()]
            lines += [f"| {shape} {size} | " + " | ".join(cells) + " |"]
    (args.out / "tables.md").write_text("\n".join(lines) + "\n")
    print(*lines, f"\nThe figures, tables and TensorBoard logs are in {args.out}", sep="\n")
    return errors


if __name__ == "__main__":
    main()
