"""The queries and the stored state of a fitted graph or table."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.datamodules.labels import Label, Labels
from torch_normnets.tasks.graphs.landmarks import LandmarkEmbedding
from torch_normnets.tasks.graphs.reachability import Reachability

MAX_PAIRS = 2**34
"""The largest result that a query agrees to allocate: 64 GiB in float32."""

_CPU_BLOCK, _DEVICE_BLOCK = 2**18, 2**26
"""Differences that are held at once. On a CPU they should stay in its cache."""


class Nearest(NamedTuple):
    values: Tensor
    indices: Tensor


def _largest_rise(x: Tensor, y: Tensor) -> Tensor:
    """No head computes this, since a lower bound must not depend on a learned gain."""
    return (y - x).amax(-1)


class NodeDistance(LightningModule):
    """scale × maxⱼ relu(yⱼ − xⱼ) between the features of two nodes, or inf if there is no path."""

    scale: Tensor
    typical_cost: Tensor
    component: Tensor
    component_edges: Tensor
    encoded_labels: Tensor
    is_lower_bound: Tensor

    def __init__(self, encoder: LandmarkEmbedding, component: Any, edges: Any, labels: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self._labels = Labels(labels, encoder.num_embeddings)
        self.register_buffer("scale", torch.tensor(encoder.unit))
        self.register_buffer("typical_cost", torch.zeros(()))
        self.register_buffer("component", torch.as_tensor(component).clone())
        self.register_buffer("component_edges", torch.as_tensor(edges).clone())
        encoded = torch.frombuffer(bytearray(self._labels.encode()), dtype=torch.uint8)
        self.register_buffer("encoded_labels", encoded.clone())
        self.register_buffer("is_lower_bound", torch.tensor(False))
        self._index_components()

    @property
    def labels(self) -> list[str] | None:
        """The nodes' names in the order of their numbers, or None if they have only numbers."""
        return self._labels.names

    def node_index(self, labels: Label | Iterable[Label]) -> Tensor:
        """The node number of a label, or of each of several."""
        return torch.from_numpy(self._labels.numbers(labels))

    def distance(self, a: Label | Iterable[Label], b: Label | Iterable[Label]) -> Any:
        """The cost from the label `a` to the label `b`, as a float.

        If either is a list, an array or a column of labels, a tensor with the cost of each pair.
        """
        labels = self._labels
        if not (labels.is_one(a) and labels.is_one(b)):
            with torch.no_grad():
                return self(self.node_index(a), self.node_index(b))
        source, target, features = labels.number(a), labels.number(b), self.encoder.weight
        if not self._reachable.one(source, target):
            return torch.inf
        rise = _largest_rise(features[source], features[target]).item()
        return max(0.0, rise) * self.scale.item()

    def forward(self, source: Any, target: Any) -> Tensor:
        """The costs between node numbers, which broadcast."""
        source, target = self._nodes(source), self._nodes(target)
        try:
            _check_size(np.broadcast_shapes(source.shape, target.shape))
            source, target = torch.broadcast_tensors(source, target)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"Cannot pair {list(source.shape)} sources with {list(target.shape)} targets: "
                f"{error} For every source with every target, use pairwise or topk."
            ) from None
        shape, source, target = source.shape, source.flatten(), target.flatten()
        features, size = self.encoder.weight, self._block_pairs()
        rises = features.new_empty(len(source))
        for start in range(0, len(source), size):
            rows = slice(start, start + size)
            x, y = features.index_select(0, source[rows]), features.index_select(0, target[rows])
            rises[rows] = _largest_rise(x, y)
        return self._costs(rises, source, target).view(shape)

    @torch.no_grad()
    def pairwise(self, sources: Any, targets: Any = None) -> Tensor:
        """The table `[N, M]` of costs between node numbers. `targets` defaults to `sources`."""
        sources, targets = self._sets(sources, targets)
        _check_size((len(sources), len(targets)))
        table = self.scale.new_empty(len(sources), len(targets))
        for rows, costs in self._table_rows(sources, targets, outward=True):
            table[rows] = costs
        return table

    @torch.no_grad()
    def topk(
        self,
        sources: Any,
        targets: Any = None,
        k: int = 10,
        *,
        direction: Literal["from", "to"] = "from",
    ) -> Nearest:
        """For each of `sources`, the `k` nearest of `targets`, nearest first.

        It returns `values` and `indices`, both `[N, k]`; the indices are places in `targets`. With
        `direction="to"` the cost is that of coming from the target, as for the nearest vehicle.
        The full table is never held.
        """
        outward = arguments.one_of("direction", direction, ("from", "to")) == "from"
        sources, targets = self._sets(sources, targets)
        if arguments.count("k", k) > len(targets):
            raise ValueError(f"k={k}, but there are only {len(targets)} targets to choose from.")
        _check_size((len(sources), k))
        found = Nearest(self.scale.new_empty(len(sources), k), sources.new_empty(len(sources), k))
        for rows, costs in self._table_rows(sources, targets, outward):
            found.values[rows], found.indices[rows] = costs.topk(k, largest=False)
        return found

    def _table_rows(
        self, queries: Tensor, others: Tensor, outward: bool
    ) -> Iterator[tuple[slice, Tensor]]:
        features, size = self.encoder.weight, self._block_pairs()
        parts = features[others].split(size)
        height = max(1, size // max(1, len(others)))
        for start in range(0, len(queries), height):
            rows = slice(start, start + height)
            nodes = queries[rows, None]
            x = features[nodes]
            rises = [_largest_rise(x, y) if outward else _largest_rise(y, x) for y in parts]
            ends = (nodes, others) if outward else (others, nodes)
            yield rows, self._costs(torch.cat(rises, 1), *ends)

    def _costs(self, rises: Tensor, source: Tensor, target: Tensor) -> Tensor:
        costs = (rises.relu() * self.scale).to(self.scale.dtype)
        if self._reachable.size == 1:
            return costs
        reachable = self._reachable(source.cpu().numpy(), target.cpu().numpy())
        return costs.where(torch.from_numpy(reachable).to(costs.device), torch.inf)

    def _block_pairs(self) -> int:
        block = _CPU_BLOCK if self.scale.is_cpu else _DEVICE_BLOCK
        return max(1, block // self.encoder.embedding_dim)

    def _sets(self, sources: Any, targets: Any) -> tuple[Tensor, Tensor]:
        sets = self._nodes(sources), self._nodes(sources if targets is None else targets)
        if any(nodes.ndim != 1 for nodes in sets):
            raise ValueError(
                f"Expected two lists of node numbers, but got shapes {list(sets[0].shape)} and "
                f"{list(sets[1].shape)}. Use [node] for a single one."
            )
        return sets

    def _nodes(self, numbers: Any) -> Tensor:
        found = numbers if isinstance(numbers, Tensor) else np.array(numbers)
        if isinstance(found, np.ndarray) and found.size and found.dtype.kind not in "iu":
            raise TypeError(
                f"Expected node numbers, but got {found.dtype}. Use node_index(labels)."
            )
        nodes = torch.as_tensor(found, device=self.scale.device)
        if nodes.numel() and (nodes.is_floating_point() or nodes.dtype == torch.bool):
            raise TypeError(
                f"Expected node numbers, but got {nodes.dtype}. Use node_index(labels)."
            )
        nodes = nodes.long()
        if nodes.numel() and not 0 <= nodes.min() <= nodes.max() < len(self.component):
            raise IndexError(
                f"Node numbers run from 0 to {len(self.component) - 1}, but got {nodes.min()} to "
                f"{nodes.max()}. Use node_index(labels)."
            )
        return nodes

    def _index_components(self) -> None:
        parts = self.component.cpu().numpy(), self.component_edges.cpu().numpy()
        self._reachable = Reachability(*parts)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        def saved(name: str) -> Tensor | None:
            return state_dict.get(prefix + name)

        features, component, edges = map(saved, ("encoder.weight", "component", "component_edges"))
        if features is not None and features.shape == self.encoder.weight.shape:
            # Version 0.1 stored neither labels nor lower bounds.
            state_dict.setdefault(prefix + "encoded_labels", self.encoded_labels)
            state_dict.setdefault(prefix + "is_lower_bound", torch.tensor(False))
            if features.dtype == torch.float64 or saved("is_lower_bound"):
                self.encoder.to(features.dtype)
                self.scale = self.scale.to(state_dict.get(prefix + "scale", self.scale).dtype)
            encoded = state_dict[prefix + "encoded_labels"]
            self.encoded_labels = encoded.to(self.scale.device, copy=True)
            self._labels = Labels.decode(encoded.cpu().numpy().tobytes(), len(features))
            if (
                component is not None
                and edges is not None
                and not (
                    component.cpu().equal(self.component.cpu())
                    and edges.cpu().equal(self.component_edges.cpu())
                )
            ):
                self.component = component.to(self.scale.device, copy=True)
                self.component_edges = edges.to(self.scale.device, copy=True)
                self._index_components()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = self.encoder.weight.detach()[:0]
        if fn(before).element_size() < before.element_size() and self.is_lower_bound:
            raise TypeError(
                f"Rounding these {before.dtype} features would break their lower bound. Keep "
                "their type, or cast the costs that the model returns."
            )
        return super()._apply(fn, recurse)


def _check_size(shape: tuple[int, ...]) -> None:
    if np.prod(shape, dtype=float) > MAX_PAIRS:
        raise ValueError(
            f"A result of shape {list(shape)} is over the limit of {MAX_PAIRS:,} costs. Use topk "
            "with a small k, or loop over chunks of the sources."
        )
