"""Learn the travel times of a directed graph: from an edge list, or of a generated one-way grid."""

import argparse
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch.callbacks import TQDMProgressBar
from scipy import sparse

from torch_normnets.datamodules import GraphDataModule
from torch_normnets.tasks import fit_graph


def one_way_grid(side: int, seed: int = 0) -> sparse.coo_array:
    """A town whose streets alternate in direction, with a fast two-way avenue at every eighth."""
    rng = np.random.default_rng(seed)
    nodes = np.arange(side * side, dtype=np.int32).reshape(side, side)
    sources, targets, costs = [], [], []
    for streets in (nodes, nodes.T):
        for number, street in enumerate(streets):
            is_avenue = number % 8 == 0 or number == side - 1
            for way in (street, street[::-1]) if is_avenue else (street[:: (-1) ** number],):
                sources.append(way[:-1])
                targets.append(way[1:])
                costs.append(rng.uniform(10, 30, side - 1) / (2 if is_avenue else 1))
    return sparse.coo_array((np.hstack(costs), (np.hstack(sources), np.hstack(targets))))


def graph_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("file", nargs="?", type=Path, help="an edge list")
    for column in ("source", "target", "weight"):
        parser.add_argument(
            f"--{column}", default=column, help=f"the name of the {column} column, or its number"
        )
    parser.add_argument("--no-header", action="store_true", help="columns are numbers from 0")
    parser.add_argument(
        "--decimal", choices=[".", ","], help="the decimal mark, if it is ambiguous"
    )
    parser.add_argument("--undirected", action="store_true", help="edges lead both ways")
    parser.add_argument("--side", type=int, default=40, help="of the generated grid")
    parser.add_argument("--features", type=int, default=64, help="numbers for each node")
    parser.add_argument("--steps", type=int, help="None takes those of fit_graph")
    return parser


def read_graph(parser: argparse.ArgumentParser, args: argparse.Namespace) -> GraphDataModule:
    columns = {"source": args.source, "target": args.target, "weight": args.weight}
    try:
        if args.no_header:
            columns = {
                name: number if given == name else int(given)
                for number, (name, given) in enumerate(columns.items())
            }
        if args.file:
            options = {"directed": False if args.undirected else None, "decimal": args.decimal}
            data = GraphDataModule.from_csv(args.file, **columns, **options)
        else:
            data = GraphDataModule(one_way_grid(args.side))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(f"{data.num_nodes:,} nodes, {data.graph.forward.nnz:,} edges")
    return data


def main(argv: Sequence[str] | None = None) -> float:
    parser = graph_parser(__doc__)
    parser.add_argument("--lower-bound", action="store_true", help="never exceed the true cost")
    parser.add_argument("--save", type=Path, help="a file for the state dict and the node labels")
    args = parser.parse_args(argv)
    data = read_graph(parser, args)
    progress = {"enable_progress_bar": True, "callbacks": [TQDMProgressBar(refresh_rate=50)]}
    model = fit_graph(
        data, args.features, lower_bound=args.lower_bound, steps=args.steps, **progress
    )
    if args.save:
        torch.save({"state_dict": model.state_dict(), "labels": data.labels}, args.save)
    if model.encoder.is_exact:
        print("The graph is so small that the model holds its costs exactly.")
        return float("nan")

    names = data.labels or range(data.num_nodes)
    for source, target, _ in islice(data.test_dataloader(), 1):
        for a, b in zip(source[:5], target[:5], strict=True):
            exact, learned = (known.distance(names[a], names[b]) for known in (data, model))
            print(f"{names[a]} -> {names[b]}: exact {exact:.4g}, learned {learned:.4g}")
    report = model.report(data)
    print(
        f"Mean relative error: {report.all_pairs:.2%} on unseen pairs, {report.nearest_10:.2%} on "
        f"the ten nearest, {report.next_90:.2%} on the next ninety\n"
        f"Recall of the ten nearest: {report.recall_10:.1%}"
    )
    return report.all_pairs


if __name__ == "__main__":
    main()
