"""Learn the travel times of a directed graph: from an edge list, or of a generated one-way grid."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from scipy import sparse

from torch_normnets.datamodules import GraphDataModule
from torch_normnets.diagnostics import RelativeError
from torch_normnets.tasks import fit_graph


def one_way_grid(side: int, seed: int = 0) -> sparse.coo_array:
    """A town whose streets alternate in direction, with a fast two-way avenue at every eighth."""
    rng = np.random.default_rng(seed)
    nodes = np.arange(side * side).reshape(side, side)
    sources, targets, costs = [], [], []
    for streets in (nodes, nodes.T):
        for number, street in enumerate(streets):
            is_avenue = number % 8 == 0 or number == side - 1
            for way in (street, street[::-1]) if is_avenue else (street[:: (-1) ** number],):
                sources.append(way[:-1])
                targets.append(way[1:])
                costs.append(rng.uniform(10, 30, side - 1) / (2 if is_avenue else 1))
    return sparse.coo_array((np.hstack(costs), (np.hstack(sources), np.hstack(targets))))


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="an edge list with a header")
    for column in ("source", "target", "weight"):
        parser.add_argument(f"--{column}", default=column, help=f"the name of the {column} column")
    parser.add_argument("--decimal", choices=[".", ","])
    parser.add_argument("--undirected", action="store_true")
    parser.add_argument("--side", type=int, default=40, help="of the generated grid")
    parser.add_argument("--features", type=int, default=64)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--save", type=Path, help="a file for the state dict and the node labels")
    args = parser.parse_args(argv)

    try:
        if args.file:
            columns = {"source": args.source, "target": args.target, "weight": args.weight}
            options = {"directed": not args.undirected, "decimal": args.decimal}
            data = GraphDataModule.from_csv(args.file, **columns, **options)
        else:
            data = GraphDataModule(one_way_grid(args.side))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(f"{data.num_nodes:,} nodes, {data.graph.forward.nnz:,} edges")
    progress = {"enable_progress_bar": True, "callbacks": [TQDMProgressBar(refresh_rate=50)]}
    model = fit_graph(data, args.features, steps=args.steps, **progress)
    if args.save:
        torch.save({"state_dict": model.state_dict(), "labels": data.labels}, args.save)

    error, names = RelativeError(), data.labels or range(data.num_nodes)
    unseen = () if model.encoder.is_exact else data.test_dataloader()
    for number, (source, target, cost) in enumerate(unseen):
        learned = model(source, target)
        error.update(learned, cost)
        for a, b, exact, guess in list(zip(source, target, cost, learned, strict=True))[:5]:
            if number == 0:
                print(f"{names[a]} -> {names[b]}: exact {exact:.4g}, learned {guess:.4g}")
    if not error.update_called:
        print("The graph is so small that it has no unseen pairs to test on.")
        return float("nan")
    print(f"Mean relative error on {error.count:,} unseen pairs: {error.compute():.2%}")
    return error.compute().item()


if __name__ == "__main__":
    main()
