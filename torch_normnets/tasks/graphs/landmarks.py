"""A node embedding that starts from exact costs to and from landmarks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.datamodules.graph import Graph, Nodes
from torch_normnets.datamodules.pairs import TRAIN

_CANDIDATES_PER_FEATURE = 4
_TRIAL_PAIRS = 16_384


class LandmarkEmbedding(nn.Embedding):
    """`features` numbers for each node, such that maxⱼ relu(yⱼ − xⱼ) is already a fair distance.

    For a landmark L, both d(L, t) − d(L, s) and d(s, L) − d(t, L) are lower bounds on d(s, t), as
    in the ALT search of Goldberg and Harrelson (2005). Each feature is one such potential, picked
    greedily to tighten the bound on training pairs.

    Args:
        datamodule: The graph. It learns of the landmarks, and keeps their pairs out of its
            validation and test batches. None leaves the weights random, to load a state dict into.
        features: Numbers for each node.
        num_nodes: Needed only without a datamodule.
    """

    def __init__(
        self,
        datamodule: GraphDataModule | None,
        features: int = 64,
        *,
        num_nodes: int | None = None,
    ) -> None:
        size = datamodule.num_nodes if datamodule else arguments.count("num_nodes", num_nodes)
        super().__init__(size, arguments.count("features", features))
        self.unit = 1.0
        """The cost that a difference of 1 stands for."""
        self.is_exact = size <= features
        """Whether every node is a landmark, which makes the bound the true cost."""
        if datamodule:
            self._start_from(datamodule)

    @torch.no_grad()
    def _start_from(self, data: GraphDataModule) -> None:
        if self.is_exact:
            self.unit = float(data.graph.forward.data.mean())
            chosen = [(node, False) for node in range(data.num_nodes)]
        else:
            self.unit = data.pairs(TRAIN).cost.mean().item()
            chosen = _tightest(data, self.embedding_dim)
        self.weight.zero_()
        for column, (node, inward) in zip(self.weight.T, chosen, strict=False):
            (values,) = next(_potentials(data.graph, np.array([node]), inward))
            column.copy_((values - values.mean()) / self.unit)
            data.landmarks.add(node)


def _potentials(graph: Graph, roots: Nodes, inward: bool) -> Iterator[Tensor]:
    """Unreachable nodes get the farthest cost, which keeps every bound true."""
    for _, costs in graph.trees(roots, inward=inward):
        farthest = np.where(np.isfinite(costs), costs, 0).max(1, keepdims=True)
        yield torch.from_numpy(np.minimum(costs, farthest) * (-1 if inward else 1))


def _tightest(data: GraphDataModule, count: int) -> list[tuple[int, bool]]:
    """Landmarks, and whether each one's tree leads inward, in greedy order."""
    pairs, rng = data.pairs(TRAIN), np.random.default_rng([data.seed, 2])
    source, target, cost = pairs[torch.from_numpy(rng.integers(len(pairs), size=_TRIAL_PAIRS))]
    source, target, cost = source[cost > 0], target[cost > 0], cost[cost > 0]
    # On large graphs each search is dear, and a wider choice gains less.
    choice = count * (_CANDIDATES_PER_FEATURE if data.num_nodes < 50_000 else 1)
    ends = np.concatenate([source.numpy(), target.numpy()])  # so that no isolated node is tried
    candidates = rng.permutation(np.unique(ends))[:choice]
    tightness = torch.cat(
        [
            ((rows[:, target] - rows[:, source]) / cost).clamp(0, 1).float()
            for inward in (False, True)
            for rows in _potentials(data.graph, candidates, inward)
        ]
    )
    bound, taken, chosen = torch.zeros(len(cost)), torch.zeros(len(tightness)), []
    for _ in range(count):
        best = int((tightness.maximum(bound).mean(1) - taken).argmax())
        bound, taken[best] = bound.maximum(tightness[best]), 1
        inward, place = divmod(best, len(candidates))
        chosen.append((int(candidates[place]), bool(inward)))
    return chosen
