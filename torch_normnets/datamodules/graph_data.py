"""Shortest-path costs of a directed graph as a DataModule."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torch_normnets import arguments
from torch_normnets.datamodules.batches import loader
from torch_normnets.datamodules.edge_list import Column, Decimal, read_edges
from torch_normnets.datamodules.graph import Graph, adjacency_of
from torch_normnets.datamodules.labels import Label, Labels, number_ends, read_costs
from torch_normnets.datamodules.pairs import TEST, TRAIN, VAL, Pairs, sample_pairs
from torch_normnets.datamodules.ranges import Rows, sample_near_pairs, sample_rows


class GraphDataModule(LightningDataModule):
    """Batches `(source, target, cost)` of node numbers and the exact cost of the shortest path.

    A tenth of all pairs is kept for validation and testing, and is never trained on in either
    direction. Unreachable pairs are in no split. Each rank draws its own training batches.

    Args:
        adjacency: A square scipy sparse matrix of costs, from row to column. Stored zeros are
            edges. Of duplicate entries the smallest counts, so pass them in COO form: converting
            to CSR adds them up.
        labels: The nodes' names. By default, their numbers.
        batch_size: Pairs in a batch. By default a quarter of the nodes, from 4,096 to 16,384.
        batches_per_epoch: Training batches in an epoch, over all ranks.
        near_share: The share of each training batch that is spread evenly over the ranges, from
            nearest neighbours to far ones. The rest is uniform over pairs, which are nearly all
            far. By default it is the task's `near_share`: 0.4 for `GraphDistance`, otherwise 0.
        seed: Seed of the splits and the batches.

    Example:
        >>> from scipy import sparse
        >>> cycle = sparse.coo_array(([1.0, 2.0, 4.0], ([0, 1, 2], [1, 2, 0])))
        >>> data = GraphDataModule(cycle, labels=["a", "b", "c"])
        >>> data.distance("a", "c"), data.distance("c", "a"), data.node_index(["c", "b"])
        (3.0, 4.0, tensor([2, 1]))
    """

    def __init__(
        self,
        adjacency: Any,
        *,
        labels: Sequence[Label] | None = None,
        batch_size: int | None = None,
        batches_per_epoch: int = 500,
        near_share: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.batches_per_epoch = arguments.count("batches_per_epoch", batches_per_epoch)
        if near_share is not None and arguments.non_negative("near_share", near_share) > 1:
            raise ValueError(f"near_share must be from 0 to 1, but got {near_share}.")
        self.near_share = near_share
        self.seed = arguments.count("seed", seed, minimum=0)
        self.graph = Graph(adjacency)
        self.num_nodes = self.graph.size
        if (
            batch_size is None
        ):  # a step updates every node, so a large graph wants fewer, larger ones
            batch_size = min(max(4096, self.num_nodes // 4), 16_384)
        self.batch_size = arguments.count("batch_size", batch_size)
        self._labels = Labels(labels, self.num_nodes)
        self.labels = self._labels.names
        self._pairs: list[Pairs] | None = None
        self._rows: dict[int, Rows] = {}
        if self.graph.stranded:
            rank_zero_warn(
                f"{self.graph.stranded:,} of {self.num_nodes:,} nodes lie outside the largest "
                "strongly connected part, so some pairs are unreachable. Those get no label."
            )

    @classmethod
    def from_csv(
        cls,
        path: str | Path,
        *,
        source: Column = "source",
        target: Column = "target",
        weight: Column | None = "weight",
        directed: bool | None = None,
        decimal: Decimal | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> "GraphDataModule":
        """Read a table of edges. Labels are text, so `007` is not `7`.

        Columns are given by name, or by number from 0 if the file has no header.

        Args:
            path: The file, which may end in `.gz`. Its separator, title lines, comments and empty
                rows are found and dealt with.
            source: The column of the nodes that edges leave. Case and spaces do not matter.
            target: The column of the nodes that they reach.
            weight: The column of their costs, or None for a cost of 1 each.
            directed: If False, every edge also leads back. By default only those do whose `Type`
                column says `Undirected`, as Gephi writes it.
            decimal: `"."` or `","`. Needed only if every marked value looks like `1,234`.
            encoding: Needed only beyond UTF-8, UTF-16 and Windows-1252.
            **options: For the constructor.
        """
        edges = read_edges(path, source, target, weight, decimal, encoding)
        two_way = edges.two_way if directed is None else not directed
        adjacency = adjacency_of(edges.ends, edges.weights, len(edges.labels), two_way)
        return cls(adjacency, labels=edges.labels, **options)

    @classmethod
    def from_edges(
        cls,
        source: Iterable[Label],
        target: Iterable[Label],
        weight: Iterable[float] | None = None,
        directed: bool = True,
        **options: Any,
    ) -> "GraphDataModule":
        """Build the graph from lists, arrays, tensors or the columns of a DataFrame.

        Args:
            source: The label of the node that each edge leaves: any text or integer.
            target: The label of the node that it reaches.
            weight: Its cost. By default, 1.
            directed: If False, every edge also leads back.
            **options: For the constructor.

        Example:
            >>> data = GraphDataModule.from_edges(["a", "b"], ["b", 7], [1.5, 2], directed=False)
            >>> data.distance(7, "a")
            3.5
        """
        labels, ends = number_ends(source, target)
        count = ends.shape[1]
        costs = np.ones(count) if weight is None else read_costs("weight", weight, count)
        return cls(adjacency_of(ends, costs, len(labels), not directed), labels=labels, **options)

    @classmethod
    def from_networkx(
        cls, graph: Any, weight: str | None = "weight", **options: Any
    ) -> "GraphDataModule":
        """Build the graph from a networkx graph or multigraph, with its nodes in their order.

        Args:
            graph: Directed or not.
            weight: The attribute that holds each edge's cost, or None for a cost of 1 each. A
                graph whose edges have no attributes needs neither.
            **options: For the constructor.
        """
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        edges = list(graph.edges(data=True))
        if weight is None or (weight == "weight" and not any(found for *_, found in edges)):
            costs = np.ones(len(edges))
        else:
            for a, b, found in edges:
                if weight not in found:
                    raise ValueError(
                        f"The edge from {a!r} to {b!r} has no {weight!r}, only {list(found)}. "
                        "Name the cost with weight=, or pass weight=None for a cost of 1 each."
                    )
            costs = read_costs(weight, [found[weight] for *_, found in edges], len(edges))
        ends = np.array([(numbers[a], numbers[b]) for a, b, _ in edges], np.int64).reshape(-1, 2)
        adjacency = adjacency_of(ends.T, costs, len(numbers), not graph.is_directed())
        return cls(adjacency, labels=list(numbers), **options)

    def node_index(self, labels: Label | Iterable[Label]) -> Tensor:
        """The node number of a label, or of each of several."""
        return torch.from_numpy(self._labels.numbers(labels))

    def distance(self, a: Label, b: Label) -> float:
        """The exact cost from the label `a` to the label `b`; inf if there is no path."""
        source, target = self.node_index([a, b]).numpy()
        _, costs = next(self.graph.trees(source[None]))
        return float(costs[0, target])

    def setup(self, stage: str | None = None) -> None:
        self.pairs(TRAIN)

    def pairs(self, split: int) -> Pairs:
        if self._pairs is None:
            self._pairs = sample_pairs(self.graph, self.seed)
            if len(self._pairs[TRAIN]) == 0:
                raise ValueError(
                    "This graph has too few connected pairs to hold any out and train."
                )
        return self._pairs[split]

    @cached_property
    def near_pairs(self) -> Pairs:
        near = sample_near_pairs(self.graph, self.seed)
        return near if len(near) else self.pairs(TRAIN)

    def rows(self, split: int) -> Rows:
        """Whole rows of the table of costs, on which a model is judged at every range."""
        if split not in self._rows:
            self._rows[split] = sample_rows(self.graph, self.seed, split)
        return self._rows[split]

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(_RandomBatches(self), batch_size=None, collate_fn=tuple)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._held_out(VAL)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._held_out(TEST)

    def _held_out(self, split: int) -> DataLoader[Any]:
        return loader(
            *self.pairs(split)[torch.arange(len(self.pairs(split)))], batch_size=self.batch_size
        )


class _RandomBatches(Dataset[tuple[Tensor, ...]]):
    """Batch i follows from the seed, the rank, the epoch and i."""

    def __init__(self, data: GraphDataModule) -> None:
        self.data, share = data, data.near_share
        if share is None:
            share = getattr(data.trainer and data.trainer.lightning_module, "near_share", 0)
        near = int(share * data.batch_size)
        self.parts = [(data.pairs(TRAIN), data.batch_size - near)]
        self.parts += [(data.near_pairs, near)] if near else []

    def __len__(self) -> int:
        return self.data.batches_per_epoch

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        trainer = self.data.trainer
        place = (trainer.global_rank, trainer.current_epoch) if trainer else (0, 0)
        rng = np.random.default_rng([self.data.seed, 1, *place, index])
        drawn = [
            pairs[torch.from_numpy(rng.integers(len(pairs), size=count))]
            for pairs, count in self.parts
        ]
        return tuple(map(torch.cat, zip(*drawn, strict=True)))
