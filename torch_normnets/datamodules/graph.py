"""A directed graph with non-negative costs, and its exact shortest paths."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

MAX_NODES = 20_000_000
"""A fit needs about 2 kB for each node."""

Nodes = NDArray[np.int64]
Costs = NDArray[np.float64]


def adjacency_of(ends: Nodes, costs: Costs, size: int, two_way: Any = False) -> sparse.coo_array:
    """The matrix of the edges `[2, E]`. `two_way` says, for all or for each, if it leads back."""
    back = np.broadcast_to(two_way, len(costs))
    ends, costs = np.hstack([ends, ends[::-1, back]]), np.hstack([costs, costs[back]])
    return sparse.coo_array((costs, tuple(ends)), shape=(size, size))


class Graph:
    """Every stored entry is an edge, zeros too. Of parallel edges the shortest counts."""

    def __init__(self, adjacency: Any) -> None:
        if not sparse.issparse(adjacency):
            raise TypeError(
                f"adjacency must be a scipy sparse matrix, but got {type(adjacency).__name__}. If "
                "zeros mean no edge, pass scipy.sparse.coo_array(adjacency)."
            )
        if adjacency.ndim != 2 or adjacency.shape[0] != adjacency.shape[1]:
            raise ValueError(f"adjacency must be square, but has shape {adjacency.shape}.")
        self.size: int = adjacency.shape[0]
        if self.size > MAX_NODES:
            raise ValueError(
                f"The graph has {self.size:,} nodes, over the limit of {MAX_NODES:,}. If the node "
                "numbers are sparse, renumber them; otherwise take a region of the graph."
            )
        if adjacency.format in ("bsr", "dia"):  # these pad with zeros that are no edges
            adjacency = adjacency.tocsr(copy=True)
            adjacency.eliminate_zeros()
        edges = adjacency.tocoo()
        costs = edges.data.astype(np.float64)
        for bad in np.flatnonzero(~(np.isfinite(costs) & (costs >= 0)))[:1]:
            raise ValueError(
                f"The edge from {edges.row[bad]} to {edges.col[bad]} costs {costs[bad]}. Costs "
                "must be finite and not negative; leave out edges that cannot be used."
            )
        # Not through scipy's constructors, which would add parallel edges up.
        keys = edges.row.astype(np.int64) * self.size + edges.col
        order = np.lexsort((costs, keys))
        order = order[(np.diff(keys[order], prepend=-1) > 0) & (edges.row != edges.col)[order]]
        if not costs[order].any():
            raise ValueError("The graph needs an edge with a positive cost between two nodes.")
        ends = edges.row[order].astype(np.int32), edges.col[order].astype(np.int32)
        self.forward = sparse.csr_array((costs[order], ends), shape=adjacency.shape)
        _, self.component = csgraph.connected_components(self.forward, connection="strong")

    @cached_property
    def backward(self) -> sparse.csr_array:
        return self.forward.T.tocsr()

    @cached_property
    def island(self) -> Nodes:
        """Each node's weakly connected component: no edge joins two of them."""
        return csgraph.connected_components(self.forward, connection="weak")[1]

    def edge_cost(self, quantile: float = 0.5) -> float:
        """A quantile of the positive costs of edges."""
        return float(
            np.quantile(self.forward.data[self.forward.data > 0], quantile, method="lower")
        )

    @property
    def stranded(self) -> int:
        """How many nodes lie outside the largest part in which each node can reach each other."""
        return self.size - int(np.bincount(self.component).max())

    def trees(self, roots: Nodes, *, inward: bool = False) -> Iterator[tuple[Nodes, Costs]]:
        """The costs from each root to every node, or the other way, a few roots at a time."""
        at_once = max(1, 2**21 // self.size)
        for start in range(0, len(roots), at_once):
            some = roots[start : start + at_once]
            yield some, csgraph.dijkstra(self.backward if inward else self.forward, indices=some)

    def forest(self, roots: Nodes, *, inward: bool = False) -> tuple[Costs, Nodes]:
        """Each node's cost from its nearest root, or to it, and that root; negative if none."""
        edges = self.backward if inward else self.forward
        cost, _, root = csgraph.dijkstra(
            edges, indices=roots, min_only=True, return_predecessors=True
        )
        return cost, root

    def component_edges(self) -> Nodes:
        """The edges `[2, E]` between strongly connected components."""
        edges = self.forward.tocoo()
        ends = np.stack([self.component[edges.row], self.component[edges.col]]).astype(np.int64)
        return np.unique(ends[:, ends[0] != ends[1]], axis=1)
