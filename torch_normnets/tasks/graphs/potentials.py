"""Features that never overestimate.

A feature φ is a feasible potential if φ(v) − φ(u) ≤ w on every edge from u to v of cost w. Summed
along a shortest path, that gives φ(t) − φ(s) ≤ d(s, t) for every pair.
"""

import math

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csgraph
from torch import Tensor

from torch_normnets.datamodules.graph import Costs, Graph

_BITS = {torch.float32: 23, torch.float64: 50}
"""Integers up to 2**bits, their differences and the sums of a search are exact."""


def power_of_two(value: float) -> float:
    """The first one above `value`. Multiplying by it rounds nothing."""
    return 2.0 ** math.frexp(value)[1]


def precision_for(largest: float, graph: Graph) -> torch.dtype:
    """The narrowest type in which features of up to `largest` still tell short edges apart."""
    short = graph.edge_cost(0.1)
    # Doubling the memory of a small graph costs nothing, so there it is done sooner.
    parts = {torch.float32: 4096 if graph.size < 1000 else 64, torch.float64: 64}
    for dtype, bits in _BITS.items():
        if largest / 2**bits < short / parts[dtype]:
            return dtype
    raise ValueError(
        f"Some trips cost {largest:.3g} or more, beside edges of {short:.3g}. No floating-point "
        "number can hold both. Leave out closed roads instead of giving them a huge cost."
    )


def repaired(features: Tensor, unit: float, graph: Graph) -> Tensor:
    """For each feature, the mean of the nearest feasible potentials below and above it."""
    below, above = _Envelope(graph.forward / unit), _Envelope(graph.backward / unit)
    result = torch.empty_like(features, device="cpu")
    for column, feature in zip(result.T, features.detach().T, strict=True):
        values = feature.cpu().double().numpy()
        column.copy_(torch.from_numpy((below(values) - above(-values)) / 2))
    return result.to(features.device)


def exactly_feasible(features: Tensor, unit: float, graph: Graph) -> Tensor:
    """Nearly feasible features, in units of cost, made feasible with no rounding left.

    Features and edge costs are put on one grid of integers times a power of two, with the costs
    rounded down. On that grid every difference is exact, so what holds on the edges holds for the
    floating-point result of every query.
    """
    largest = features.detach().abs().max().item() * unit
    dtype = precision_for(largest, graph)
    step, edges = power_of_two(largest) / 2 ** _BITS[dtype], graph.forward.copy()
    edges.data = np.floor(edges.data / step)
    below, exact = _Envelope(edges), graph.forward.tocoo()
    result = torch.empty(features.shape, dtype=dtype)
    for column, feature in zip(result.T, features.detach().T, strict=True):
        values = np.round(feature.cpu().double().numpy() * (unit / step))
        stored = column.copy_(torch.from_numpy(below(values) * step)).numpy()
        if not (stored[exact.col] - stored[exact.row] <= exact.data).all():
            raise RuntimeError("A feature rises by more than an edge's cost, so it bounds nothing.")
    return result.to(features.device)


class _Envelope:
    """The largest feasible potential below φ, which is minᵤ φ(u) + d(u, v).

    It is one search from an added node whose edge to each u costs φ(u).
    """

    def __init__(self, edges: sparse.csr_array) -> None:
        self.size = size = edges.shape[0]
        parts = (
            np.append(edges.data, np.zeros(size)),
            np.append(edges.indices, np.arange(size)).astype(np.int32),
            np.append(edges.indptr, edges.nnz + size).astype(np.int32),
        )
        self.edges = sparse.csr_array(parts, shape=(size + 1, size + 1))

    def __call__(self, values: Costs) -> Costs:
        least = values.min()
        self.edges.data[-self.size :] = values - least
        return csgraph.dijkstra(self.edges, indices=self.size)[:-1] + least
