"""A node embedding that starts from exact costs to and from landmarks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.datamodules.pairs import TRAIN

_CANDIDATES_PER_FEATURE = 4
_TRIAL_PAIRS = 16_384


class LandmarkEmbedding(nn.Embedding):
    """`features` numbers for each node, such that maxⱼ relu(yⱼ − xⱼ) is already a fair distance.

    For a landmark L, both d(L, t) − d(L, s) and d(s, L) − d(t, L) are lower bounds on d(s, t), as
    in the ALT search of Goldberg and Harrelson (2005). Each feature is one such potential, picked
    greedily to tighten the bound on training pairs. The unit is the mean training cost.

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
        if datamodule:
            _write_potentials(self.weight.data, datamodule)


def _write_potentials(weight: Tensor, data: GraphDataModule) -> None:
    features, pairs = weight.shape[1], data.pairs(TRAIN)
    rng = np.random.default_rng([data.seed, 2])
    source, target, cost = pairs[torch.from_numpy(rng.integers(len(pairs), size=_TRIAL_PAIRS))]
    source, target, cost = source[cost > 0], target[cost > 0], cost[cost > 0]
    # On large graphs each search is dear, and a wider choice gains less.
    count = features * (_CANDIDATES_PER_FEATURE if data.num_nodes < 50_000 else 1)
    # Ends of training pairs, so that isolated nodes are never tried.
    ends = np.concatenate([source.numpy(), target.numpy()])
    candidates = rng.permutation(np.unique(ends))[:count]

    def potentials(roots: np.ndarray, inward: bool) -> Iterator[Tensor]:
        """Unreachable nodes get the farthest cost, which keeps every bound true."""
        for _, costs in data.graph.trees(roots, inward=inward):
            farthest = np.where(np.isfinite(costs), costs, 0).max(1, keepdims=True)
            yield torch.from_numpy(np.minimum(costs, farthest) * (-1 if inward else 1))

    tightness = torch.cat(
        [
            ((rows[:, target] - rows[:, source]) / cost).clamp(0, 1).float()
            for inward in (False, True)
            for rows in potentials(candidates, inward)
        ]
    )
    bound = torch.zeros(len(cost))
    for column in weight.T:
        best = int(tightness.maximum(bound).sum(1).argmax())
        bound = bound.maximum(tightness[best])
        inward, place = divmod(best, len(candidates))
        (values,) = next(potentials(candidates[[place]], bool(inward)))
        column.copy_((values - values.mean()) / cost.mean())
        data.landmarks.add(int(candidates[place]))
