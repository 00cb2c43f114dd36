"""Guide an A* search with a learned lower bound, and count the nodes that it visits."""

import heapq
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import sparse

from torch_normnets.datamodules import GraphDataModule
from torch_normnets.datamodules.pairs import TEST
from torch_normnets.tasks import GraphDistance, fit_graph

if __package__:
    from examples.road_distances import graph_parser, read_graph
else:
    from road_distances import graph_parser, read_graph

Bound = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def a_star(
    edges: sparse.csr_array, source: int, target: int, left: Sequence[float]
) -> tuple[float, int]:
    """The cost of the shortest path, and the nodes visited. `left[v]` bounds v's cost to go."""
    best, visited, queue = {source: 0.0}, set(), [(left[source], 0.0, source)]
    while queue:
        _, _, node = heapq.heappop(queue)
        if node in visited:  # a consistent bound never needs a node twice
            continue
        visited.add(node)
        if node == target:
            return best[node], len(visited)
        leaving = slice(edges.indptr[node], edges.indptr[node + 1])
        ends, weights = edges.indices[leaving].tolist(), edges.data[leaving].tolist()
        for end, weight in zip(ends, weights, strict=True):
            if (cost := best[node] + weight) < best.get(end, math.inf):
                best[end] = cost
                heapq.heappush(queue, (cost + left[end], -cost, end))
    return math.inf, len(visited)


def no_bound(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """With this, A* is Dijkstra's search."""
    return torch.zeros(len(source))


def visits(data: GraphDataModule, bound: Bound, trips: int) -> np.ndarray:
    """The nodes visited on each of some held-out trips, whose costs must come out right."""
    pairs, nodes, counts = data.pairs(TEST), torch.arange(data.num_nodes), []
    for source, target, true in zip(*pairs[torch.arange(min(trips, len(pairs)))], strict=True):
        left = bound(nodes, target.expand_as(nodes)).tolist()
        cost, count = a_star(data.graph.forward, int(source), int(target), left)
        if not math.isclose(cost, true, rel_tol=1e-5):
            raise RuntimeError(f"A* found {cost} from {source} to {target}, not {true}.")
        counts.append(count)
    return np.array(counts)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = graph_parser(__doc__)
    parser.add_argument("--trips", type=int, default=200, help="to search for")
    args = parser.parse_args(argv)
    data = read_graph(parser, args)
    bounds = {
        "Dijkstra": no_bound,
        "A* with landmarks": GraphDistance(data, args.features).as_lower_bound(data),
        "A* with the learned bound": fit_graph(
            data, args.features, lower_bound=True, steps=args.steps
        ),
    }
    means = {}
    for name, bound in bounds.items():
        counts = visits(data, bound, args.trips)
        means[name] = counts.mean()
        print(f"{name}: {counts.mean():,.0f} nodes visited on average, {counts.max():,} at most")
    return means


if __name__ == "__main__":
    main()
