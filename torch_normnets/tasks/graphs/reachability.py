"""Whether a path leads from one node to another, without a search for each query."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import csgraph

from torch_normnets.datamodules.graph import Nodes

_MAX_BOUNDS = 2**25
"""The index stops at 256 MB. Queries from the components that it then lacks are searched."""


class Reachability:
    """Interval labels on the strongly connected components.

    Numbered in the order in which a depth-first search leaves them, the components that one can
    reach form a few runs: a single one in a chain or a tree.
    """

    def __init__(self, component: Nodes, edges: Nodes) -> None:
        self.size = size = int(component.max()) + 1
        self._place = _postorder(_links(edges, size))[component]
        order = np.empty(size, np.int64)
        order[component] = self._place
        self._links = _links(order[edges], size)
        runs: list[Nodes] = []
        stored, first, after = 0, self._links.indptr, self._links.indices
        # What a component leads to comes before it, so its runs are known.
        while len(runs) < size and stored < _MAX_BOUNDS:
            own = len(runs)
            parts = [runs[other] for other in after[first[own] : first[own + 1]]]
            runs.append(_merged([*parts, np.array([[own, own + 1]])]))
            stored += runs[-1].size
        self._indexed = len(runs)
        offsets = np.repeat(np.arange(len(runs)) * (size + 1), [run.size for run in runs])
        self._bounds = np.concatenate(runs).ravel() + offsets

    def one(self, source: int, target: int) -> bool:
        start, end = self._place.item(source), self._place.item(target)
        if start == end or start < self._indexed:
            return start == end or bool(self._in_a_run(start, end))
        return bool(self(np.array([source]), np.array([target]))[0])

    def __call__(self, source: Nodes, target: Nodes) -> NDArray[np.bool_]:
        """For node numbers with one or more axes, which broadcast."""
        start, end = np.broadcast_arrays(self._place[source], self._place[target])
        reachable, unsure = start == end, start > end
        starts, ends = start[unsure], end[unsure]
        found = self._in_a_run(starts, ends)
        rest = np.flatnonzero(starts >= self._indexed)
        rest = rest[np.argsort(starts[rest])]
        for rows in np.split(rest, np.flatnonzero(np.diff(starts[rest])) + 1) if len(rest) else ():
            seen = csgraph.breadth_first_order(
                self._links, starts[rows[0]], return_predecessors=False
            )
            found[rows] = np.isin(ends[rows], seen)
        reachable[unsure] = found
        return reachable

    def _in_a_run(self, start: Nodes | int, end: Nodes | int) -> NDArray[np.bool_]:
        return self._bounds.searchsorted(start * (self.size + 1) + end, "right") % 2 == 1


def _links(edges: Nodes, size: int) -> sparse.csr_array:
    return sparse.csr_array((np.ones(edges.shape[1]), tuple(edges.astype(np.int32))), (size, size))


def _postorder(links: sparse.csr_array) -> Nodes:
    size, first, after = links.shape[0], links.indptr.tolist(), links.indices.tolist()
    stack = np.flatnonzero(np.bincount(links.indices, minlength=size) == 0).tolist()
    seen, left = [False] * size, []
    while stack:
        node = stack.pop()
        if node < 0:
            left.append(~node)
        elif not seen[node]:
            seen[node] = True
            stack += [~node, *after[first[node] : first[node + 1]]]
    return np.argsort(left)


def _merged(parts: list[Nodes]) -> Nodes:
    """The union of half-open runs `[R, 2]`, as few runs in order."""
    runs = np.sort(np.concatenate(parts), axis=0)
    bounds = runs.ravel()
    kept = np.ones(len(bounds), bool)
    kept[1:-1:2] = kept[2::2] = runs[1:, 0] > runs[:-1, 1]
    return bounds[kept].reshape(-1, 2)
