"""A node embedding that starts from exact costs to and from landmarks."""

import numpy as np
import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.datamodules import GraphDataModule
from torch_normnets.datamodules.graph import Costs, Graph, Nodes
from torch_normnets.datamodules.pairs import TRAIN, Pairs
from torch_normnets.tasks.graphs.potentials import power_of_two, precision_for

_CANDIDATES_PER_FEATURE = 4
_TRIAL_PAIRS = 16_384


class LandmarkEmbedding(nn.Embedding):
    """`features` numbers for each node, such that maxⱼ relu(yⱼ − xⱼ) is already a fair distance.

    For a landmark L, both d(L, t) − d(L, s) and d(s, L) − d(t, L) are lower bounds on d(s, t), as
    in the ALT search of Goldberg and Harrelson (2005). Each feature is one such potential, picked
    greedily to tighten the bound on training pairs. Parts of the graph that no edge joins each get
    landmarks of their own.

    Args:
        datamodule: The graph. None leaves the weights random, to load a state dict into.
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
            graph = datamodule.graph
            self.is_exact = bool(exact_nodes(graph, features).all())
            pairs = None if self.is_exact else datamodule.pairs(TRAIN)
            typical = graph.edge_cost() if pairs is None else pairs.cost.median().item()
            self.unit = power_of_two(max(typical, graph.edge_cost()))
            self.weight.data = (
                landmark_features(graph, features, pairs, datamodule.seed) / self.unit
            )

    @classmethod
    def holding(cls, weight: Tensor, unit: float = 1.0) -> "LandmarkEmbedding":
        """An embedding with these features. It leaves torch's global random state alone."""
        with torch.random.fork_rng(devices=[]):
            embedding = cls(None, weight.shape[1], num_nodes=len(weight))
        embedding.weight, embedding.unit = nn.Parameter(weight), unit
        return embedding


def exact_nodes(graph: Graph, features: int) -> Tensor:
    """Which nodes lie on an island so small that all its nodes are landmarks."""
    return torch.from_numpy(np.bincount(graph.island)[graph.island] <= features)


def landmark_features(graph: Graph, features: int, pairs: Pairs | None, seed: int) -> Tensor:
    """Potentials `[nodes, features]` in units of cost, picked to come close to the `pairs`."""
    rng, sizes = np.random.default_rng([seed, 2]), np.bincount(graph.island)
    shuffled = rng.permutation(graph.size)
    shuffled = shuffled[np.argsort(graph.island[shuffled], kind="stable")]
    # On large graphs each search is dear, and a wider choice gains less.
    choice = features * (_CANDIDATES_PER_FEATURE if graph.size < 50_000 else 1)
    choice = min(choice, int(sizes.max()))

    def potential(candidate: Nodes) -> Costs:
        """Of one candidate for each island. The first `choice` lead out, and the others in."""
        inward, place = np.divmod(candidate, choice)
        roots = shuffled[sizes.cumsum() - sizes + place % sizes]
        values = np.zeros(graph.size)
        for way in np.unique(inward):
            cost = graph.forest(roots[inward == way], inward=bool(way))[0]
            # Unreachable nodes get the farthest cost, which keeps every bound true.
            cost = np.minimum(cost, cost[np.isfinite(cost)].max()) * (-1 if way else 1)
            values = np.where(inward[graph.island] == way, cost, values)
        return values - np.median(values)

    chosen = np.tile(np.arange(features)[:, None] % (2 * choice), len(sizes))
    if pairs is not None and (sizes > features).any():
        source, target, cost = (
            part.numpy()
            for part in pairs[torch.from_numpy(rng.integers(len(pairs), size=_TRIAL_PAIRS))]
        )
        tried = (potential(np.full(len(sizes), number)) for number in range(2 * choice))
        rises = np.stack([(values[target] - values[source]).astype(np.float32) for values in tried])
        tightness = np.divide(rises, cost, out=np.zeros_like(rises), where=cost > 0).clip(0, 1)
        for island in np.flatnonzero(sizes > features):
            chosen[:, island] = _tightest(tightness[:, graph.island[source] == island], features)
    result = torch.empty(graph.size, features, dtype=torch.float64)
    for column, candidate in zip(result.T, chosen, strict=True):
        column.copy_(torch.from_numpy(potential(candidate)))
    return result.to(precision_for(max(result.max().item(), -result.min().item()), graph))


def _tightest(tightness: Costs, count: int) -> list[int]:
    """The rows, in greedy order, whose maximum has the largest sum."""
    bound, chosen = np.zeros_like(tightness[0]), list[int]()
    for _ in range(count):
        gains = np.maximum(tightness, bound).sum(1)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        bound = np.maximum(bound, tightness[chosen[-1]])
    return chosen
