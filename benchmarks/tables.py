"""`fit_distances` on tables with noise and gaps, beside shortest paths and exact least squares."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
from scipy import optimize, sparse
from scipy.sparse import csgraph

from benchmarks.graphs import read
from benchmarks.timing import parser, row, table
from examples.road_distances import one_way_grid
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.tasks import fit_distances

CASES = [
    (30, 1.0, None),
    (30, 1.0, "relative"),
    (80, 1.0, None),
    (300, 1.0, None),
    (300, 0.1, None),
]
"""Places, the share of their pairs that is observed, and the loss."""


def noisy_table(data: GraphDataModule, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The costs between random nodes, and the same with normal noise of 25% of each."""
    rng, component = np.random.default_rng(seed), data.graph.component
    nodes = rng.choice(np.flatnonzero(component == np.bincount(component).argmax()), size, False)
    true = csgraph.dijkstra(data.graph.forward, indices=nodes)[:, nodes]
    return true, true * rng.normal(1, 0.25, true.shape).clip(0.05)


def fitted(costs: np.ndarray, seen: np.ndarray | None = None, **options) -> np.ndarray:
    source, target = np.indices(costs.shape).reshape(2, -1)
    observed = costs if seen is None else np.where(seen, costs, np.nan)
    model = fit_distances(source, target, observed.ravel(), **options)
    return model.pairwise(model.node_index(range(len(costs)))).cpu().numpy()


def nearest_quasimetric(costs: np.ndarray) -> np.ndarray:
    """The exact projection onto the triangle inequalities, through its dual."""
    size = len(costs)
    i, j, k = np.array(list(permutations(range(size), 3))).T
    triangles, rows = np.zeros((size * size, len(i))), np.arange(len(i))
    for pair, sign in ((i * size + k, 1), (i * size + j, -1), (j * size + k, -1)):
        triangles[pair, rows] = sign
    multipliers, _ = optimize.nnls(triangles, costs.ravel(), maxiter=100 * len(i))
    return costs - (triangles @ multipliers).reshape(size, size)


def errors(found: np.ndarray, true: np.ndarray, where: np.ndarray) -> str:
    where = where & (true > 0)
    root_mean_square = np.linalg.norm((found - true)[where]) / np.linalg.norm(true[where])
    return f"{root_mean_square:.1%}, {np.abs(found[where] / true[where] - 1).mean():.1%}"


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("files", nargs="*", help=read.__doc__)
    options.add_argument("--cases", type=int, help="run only the first few, which are small")
    args = options.parse_args(argv)
    settings = {"device": args.device, "steps": 5 if args.quick else None}
    grid = [] if args.files else [("A generated grid", GraphDataModule(one_way_grid(40)))]
    for name, data in [*map(read, args.files), *grid]:
        table(
            f"{name}: error to the noiseless costs (root mean square, mean relative)",
            *("places", "observed", "the observations", "shortest paths", "fit_distances"),
            *("shortest paths, in the gaps", "fit_distances, in the gaps"),
        )
        for size, share, loss in [(8, 1.0, None)] if args.quick else CASES[: args.cases]:
            true, noisy = noisy_table(data, size, seed=1)
            seen = np.random.default_rng(2).random(true.shape) < share
            paths = csgraph.dijkstra(sparse.csr_array(noisy * seen))
            ours = fitted(noisy, seen, loss=loss, **settings)
            gaps = [errors(found, true, ~seen) if share < 1 else "" for found in (paths, ours)]
            cells = (errors(found, true, seen) for found in (noisy, paths, ours))
            row(f"{size}, {loss} loss" if loss else size, f"{share:.0%}", *cells, *gaps)
        table(f"{name}: squared change over the least possible", "places", "mean of 3", "worst")
        for size in (5,) if args.quick else (8, 20):
            tables = [noisy_table(data, size, seed)[1] for seed in range(3)]
            ratios = [
                np.square(fitted(t, **settings) - t).sum()
                / np.square(nearest_quasimetric(t) - t).sum()
                for t in tables
            ]
            row(size, f"{np.mean(ratios):.4f}", f"{max(ratios):.4f}")


if __name__ == "__main__":
    main()
