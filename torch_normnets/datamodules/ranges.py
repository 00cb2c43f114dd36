"""Exact costs of short trips, which a uniform sample of pairs hardly ever holds."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_normnets.datamodules.graph import Graph
from torch_normnets.datamodules.pairs import TRAIN, VAL, Pairs, split_of

_NODE_VISITS = 24_000_000
_SEARCHES = 24, 1_500
_TABLE_ENTRIES = 10_000_000
_TABLE_ROWS = 16, 500


class Rows(NamedTuple):
    """The exact costs `[S, nodes]` from a few sources to every node."""

    source: Tensor
    cost: Tensor


def sample_near_pairs(graph: Graph, seed: int) -> Pairs:
    """Training pairs in which one end's rank, by cost from the other, is about log-uniform.

    With one node in r marked, the marked node nearest to v has a rank of about r. One search from
    all marked nodes at once finds it for every v, so each node visited gives a pair.
    """
    rng, size = np.random.default_rng([seed, 3]), graph.size
    searches = int(np.clip(min(_NODE_VISITS // size, 4 * size), *_SEARCHES))
    found = []
    for number, rank in enumerate(np.geomspace(3, max(3, size / 4), searches)):
        inward = number % 4 > 0  # mostly the nearest targets of a source, as that is what is asked
        roots = rng.choice(size, max(1, int(size / rank)), replace=False)
        cost, root = graph.forest(roots, inward=inward)
        node = np.flatnonzero((root >= 0) & (root != np.arange(size)))
        node = node[split_of(node, root[node], seed) == TRAIN].astype(np.int32)
        ends = (node, root[node]) if inward else (root[node], node)
        found.append((*ends, cost[node].astype(np.float32)))
    return Pairs(*(torch.from_numpy(np.concatenate(part)) for part in zip(*found, strict=True)))


def sample_rows(graph: Graph, seed: int, split: int) -> Rows:
    """Validation and testing get different sources."""
    sources = np.flatnonzero(np.diff(graph.forward.indptr))
    sources = np.random.default_rng([seed, 4]).permutation(sources)
    count = int(np.clip(_TABLE_ENTRIES // graph.size, *_TABLE_ROWS))
    sources = sources[min(int(split != VAL), len(sources) - 1) :: 2][:count]
    costs = [torch.from_numpy(costs).float() for _, costs in graph.trees(sources)]
    return Rows(torch.from_numpy(sources), torch.cat(costs))
