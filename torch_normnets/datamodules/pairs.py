"""Samples of node pairs with their exact costs."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_normnets.datamodules.graph import Graph, Nodes

TRAIN, VAL, TEST = range(3)

_NODE_VISITS = 60_000_000
"""Searches start from every node if that visits no more nodes than this."""

_LEAST_ROOTS = 256
_TRAIN_PAIRS = 12_000_000
_PAIRS_PER_NODE = 48
_HELD_OUT_PAIRS = 100_000
_HELD_OUT_ROOTS = 16


@dataclass(frozen=True)
class Pairs:
    source: Tensor
    target: Tensor
    cost: Tensor

    def __len__(self) -> int:
        return len(self.cost)

    def __getitem__(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.source[rows].long(), self.target[rows].long(), self.cost[rows]


def split_of(source: Nodes, target: Nodes, seed: int) -> NDArray[np.int8]:
    """TRAIN for nine pairs in ten, else VAL or TEST.

    It is a hash of the unordered pair, so it needs no table, and the way back, which in an
    undirected graph has the same cost, is never in another split.
    """
    low, high = np.minimum(source, target), np.maximum(source, target)
    mixed = (low.astype(np.uint64) << np.uint64(32) | high.astype(np.uint64)) + np.uint64(seed + 1)
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(31)
    return np.maximum(0, (mixed % np.uint64(20)).astype(np.int8) - 17)


def sample_pairs(graph: Graph, seed: int) -> list[Pairs]:
    """Reachable pairs of distinct nodes, for each split."""
    rng, size = np.random.default_rng([seed, 0]), graph.size
    plan: list[tuple[Nodes, bool, int, tuple[int, ...]]]
    if size * size <= _NODE_VISITS:
        plan = [(np.arange(size), False, _TRAIN_PAIRS // size, (TRAIN, VAL, TEST))]
    else:
        # Trees that lead in as well as out show every node as a source and as a target. Held-out
        # pairs get roots of their own, as pairs that share a root with training ones are easier.
        count = max(_LEAST_ROOTS, _NODE_VISITS // size) // 2
        each = max(_TRAIN_PAIRS, _PAIRS_PER_NODE * size) // (2 * count)
        outward, inward = (
            rng.permutation(np.flatnonzero(np.diff(edges.indptr)))
            for edges in (graph.forward, graph.backward)
        )
        fresh = max(_HELD_OUT_ROOTS, count // 8)
        plan = [
            (outward[:count], False, each, (TRAIN,)),
            (inward[:count], True, each, (TRAIN,)),
            (outward[-fresh:], False, 20 * _HELD_OUT_PAIRS // fresh, (VAL, TEST)),
        ]

    found: list[list[tuple[Tensor, ...]]] = [[], [], []]
    for roots, is_inward, each, splits in plan:
        for some, costs in graph.trees(roots, inward=is_inward):
            costs[np.arange(len(some)), some] = np.inf
            usable = np.isfinite(costs)
            row, node = np.nonzero(usable & (rng.random(costs.shape) * size < each))
            ends = (node, some[row]) if is_inward else (some[row], node)
            split = split_of(some[row], node, seed)
            columns = (*(end.astype(np.int32) for end in ends), costs[row, node].astype(np.float32))
            for name in splits:
                found[name].append(tuple(torch.from_numpy(c[split == name]) for c in columns))

    pairs = [Pairs(*map(torch.cat, zip(*parts, strict=True))) for parts in found]
    for name in (VAL, TEST):
        kept = torch.from_numpy(rng.permutation(len(pairs[name]))[:_HELD_OUT_PAIRS])
        pairs[name] = Pairs(*pairs[name][kept])
    return pairs
