"""Learned shortest-path costs at every range, beside landmarks, peers and exact searches."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import csgraph

from benchmarks import graph_peers
from benchmarks.graph_peers import FEATURES, farthest_landmarks, report
from benchmarks.timing import ms, parser, peak_megabytes, peer, race, row, table
from examples.a_star import no_bound, visits
from examples.road_distances import one_way_grid
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.datamodules.pairs import TEST
from torch_normnets.tasks import GraphDistance, fit_graph
from torch_normnets.tasks.graphs.fit_graph import default_steps

PARTS = ("errors", "search", "peers", "times")


def read(file: str) -> tuple[str, GraphDataModule]:
    """PATH, or PATH:SOURCE,TARGET,WEIGHT for other names."""
    path, names = file.rsplit(":", 1) if "," in file else (file, "source,target,weight")
    columns = dict(zip(("source", "target", "weight"), names.split(","), strict=True))
    return Path(path).name, GraphDataModule.from_csv(path, **columns)


def percentages(figures: Sequence[float]) -> list[str]:
    return [*(f"{error:.2%}" for error in figures[:3]), f"{figures[3]:.1%}"]


def compare(name: str, data: GraphDataModule, args) -> None:
    name, steps = f"{name}, {data.num_nodes:,} nodes", args.steps or default_steps(data.num_nodes)
    began = time.perf_counter()
    model = fit_graph(data, FEATURES, steps=steps, device=args.device)
    seconds = time.perf_counter() - began
    if {"errors", "search"} & set(args.parts):
        # Training is the same with lower_bound=True, so one fit serves both rows.
        bounds = {
            "fit_graph, as a lower bound": model.as_lower_bound(data),
            "its landmark start": GraphDistance(data, FEATURES).as_lower_bound(data),
            "32 farthest landmarks": farthest_landmarks(data),
        }
    if {"errors", "peers"} & set(args.parts):
        table(name, "method", "all pairs", "ten nearest", "next ninety", "recall of ten")
        row("fit_graph", *percentages(model.report(data)))
    if "errors" in args.parts:
        for method, bound in bounds.items():
            row(method, *percentages(report(bound, data, TEST)))
    if "peers" in args.parts:
        for method, make in graph_peers.rivals(peer("torchqmet")).items():
            rival = graph_peers.trained(method, make, data, steps, args.device)
            row(method, *percentages(report(rival, data, TEST)))
    if "search" in args.parts:
        table(f"{name}: nodes that A* visits", "bound", "mean", "most")
        for method, bound in {**bounds, "none (Dijkstra)": no_bound}.items():
            counts = visits(data, bound, 5 if args.quick else 200)
            row(method, f"{counts.mean():,.0f}", f"{counts.max():,}")
    if "times" in args.parts:
        table(f"{name}: times", "job", "time")
        row(f"fit_graph, {steps:,} steps, with its set-up", f"{seconds:.0f} s")
        time_queries(model, data, 1_000 if args.quick else 1_000_000)


def time_queries(model: GraphDistance, data: GraphDataModule, count: int) -> None:
    ends = torch.randint(data.num_nodes, (2, count), generator=torch.Generator().manual_seed(0))
    names = data.labels or range(data.num_nodes)
    a, b = ([names[node] for node in nodes.tolist()] for nodes in ends)
    nodes, first = torch.arange(data.num_nodes), ends[0, :1]
    search = partial(csgraph.dijkstra, data.graph.forward, indices=first.item())
    radius = np.sort(search())[10]
    (thousand,) = race(lambda: list(map(model.distance, a[:1000], b[:1000])))
    row("one query by label", f"{thousand * 1e3:.1f} µs")
    jobs = {
        f"{count:,} queries by node number": lambda: model(*ends),
        f"{count:,} queries by label": lambda: model.distance(a, b),
        "one source to every node": lambda: model.pairwise(first, nodes),
        "the same by an exact search": search,
        "the ten nearest of all nodes": lambda: model.topk(first, nodes, 11),
        "the same by an exact search that stops there": lambda: search(limit=radius),
    }
    for job, work in jobs.items():
        row(job, ms(*race(work)))


def large(side: int, steps: int | None, device: str) -> Callable[[], None]:
    def run() -> None:
        adjacency, start = one_way_grid(side), time.perf_counter()
        data = GraphDataModule(adjacency)
        model = fit_graph(data, FEATURES, steps=steps, device=device)
        cells = [f"{time.perf_counter() - start:.0f} s", *percentages(model.report(data))]
        print(f"| {side**2:,} | {steps or 'default'} | {' | '.join(cells)} |", end=" ", flush=True)

    return run


def main(argv: Sequence[str] | None = None) -> None:
    options = parser(__doc__)
    options.add_argument("files", nargs="*", help=read.__doc__)
    options.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    options.add_argument(
        "--sides", type=int, nargs="*", default=[], help="of large generated grids"
    )
    options.add_argument("--steps", type=int)
    args = options.parse_args(argv)
    if args.quick:
        args.steps = 5
    for file in args.files:
        compare(*read(file), args)
    if not args.files and not args.sides:
        compare("A generated grid", GraphDataModule(one_way_grid(9 if args.quick else 40)), args)
    if args.sides:
        figures = ("all pairs", "ten nearest", "next ninety", "recall of ten")
        table("Large grids", "nodes", "steps", "time", *figures, "memory beyond imports")
    for side in args.sides:
        print(f"{peak_megabytes(large, side, args.steps, args.device):,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
