"""The two-dimensional study of Pitis et al. (2020): four shapes, two sizes and six models."""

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
from torch_normnets.tasks import fit_norm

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


def hull(shape: str, size: int, seed: int, **options: object) -> HullDataModule:
    return HullDataModule(shape, train_size=size, seed=seed, dtype=torch.float64, **options)


@torch.no_grad()
def mse(head: nn.Module, points: torch.Tensor, level: float = 1.0) -> float:
    """The error on boundary points scaled to `level`."""
    return (head(level * points.to(next(head.parameters()))) - level).square().mean().item()


def spread(errors: Sequence[float]) -> str:
    return f"{statistics.median(errors):.0e} ({min(errors):.0e} to {max(errors):.0e})"


def main(argv: Sequence[str] | None = None) -> dict[tuple, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/hull_study"))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(20, 25))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--sizes", type=int, nargs="+", default=(16, 128))
    parser.add_argument("--steps", type=int, help="by default, those of fit_norm")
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
                fit_norm(head, *data.train, steps=args.steps, logger=logger, log_every_n_steps=10)
                for level in LEVELS:
                    errors[level, shape, size, name].append(mse(head, data.test[0], level))
                    logger.log_metrics(
                        {f"test_mse/{level}": errors[level, shape, size, name][-1]}, 0
                    )
                logger.finalize("success")
                progress.update()
            if seed == args.seeds[0]:
                rows[size].append(ContourRow(heads, data.true_norm, data.train[0], shape))

    for size, figure_rows in rows.items():
        figure = contour_figure(figure_rows)
        for kind in ("png", "pdf"):
            figure.savefig(args.out / f"contours_k{size}.{kind}", dpi=130)
    lines = []
    for level in LEVELS:
        lines += [f"\nTest MSE at level {level}: median (range) over {len(args.seeds)} seeds\n"]
        lines += ["| shape, k | " + " | ".join(MODELS) + " |", "| --- " * (len(MODELS) + 1) + "|"]
        for shape, size in product(args.shapes, args.sizes):
            cells = [spread(errors[level, shape, size, name]) for name in MODELS]
            lines += [f"| {shape} {size} | " + " | ".join(cells) + " |"]
    (args.out / "tables.md").write_text("\n".join(lines) + "\n")
    print(*lines, f"\nThe figures, tables and TensorBoard logs are in {args.out}", sep="\n")
    return errors


if __name__ == "__main__":
    main()
