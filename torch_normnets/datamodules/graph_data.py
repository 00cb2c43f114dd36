"""Shortest-path costs of a directed graph as a DataModule."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_warn
from scipy import sparse
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from torch_normnets import arguments
from torch_normnets.datamodules.batches import loader
from torch_normnets.datamodules.edge_list import Decimal, read_edges
from torch_normnets.datamodules.graph import Graph
from torch_normnets.datamodules.pairs import TEST, TRAIN, VAL, Pairs, sample_pairs

Label = str | int


class GraphDataModule(LightningDataModule):
    """Batches `(source, target, cost)` of node numbers and the exact cost of the shortest path.

    A tenth of all pairs is kept for validation and testing, and is never trained on in either
    direction. Unreachable pairs are in no split. Each rank draws its own training batches.

    Args:
        adjacency: A square scipy sparse matrix of costs, from row to column. Stored zeros are
            edges. Of duplicate entries the smallest counts, so pass them in COO form: converting
            to CSR adds them up.
        labels: The nodes' names. By default, their numbers.
        batch_size: Pairs in a batch.
        batches_per_epoch: Training batches in an epoch, over all ranks.
        seed: Seed of the splits and the batches.

    Example:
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
        batch_size: int = 4096,
        batches_per_epoch: int = 500,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.batch_size = arguments.count("batch_size", batch_size)
        self.batches_per_epoch = arguments.count("batches_per_epoch", batches_per_epoch)
        self.seed = arguments.count("seed", seed, minimum=0)
        self.graph = Graph(adjacency)
        self.num_nodes = self.graph.size
        self.labels = None if labels is None else [str(label) for label in labels]
        self._numbers = {label: number for number, label in enumerate(self.labels or ())}
        if self.labels is not None and not len(self.labels) == len(self._numbers) == self.num_nodes:
            raise ValueError(
                f"labels must give {self.num_nodes} different names, one for each node."
            )
        self.landmarks: set[int] = set()
        """Nodes whose exact costs a model was given. Held-out batches leave their pairs out."""
        self._pairs: list[Pairs] | None = None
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
        source: str = "source",
        target: str = "target",
        weight: str | None = "weight",
        directed: bool = True,
        decimal: Decimal | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> "GraphDataModule":
        """Read an edge list with a header. Labels are text, so `007` is not `7`.

        Args:
            path: The file. Its separator, title lines and empty rows are found and dealt with.
            source: The column of the nodes that edges leave. Case and spaces do not matter.
            target: The column of the nodes that they reach.
            weight: The column of their costs, or None for a cost of 1 each.
            directed: If False, every edge also leads back.
            decimal: `"."` or `","`. Needed only if every marked value looks like `1,234`.
            encoding: Needed only beyond UTF-8, UTF-16 and Windows-1252.
            **options: For the constructor.
        """
        edges = read_edges(path, source, target, weight, decimal, encoding)
        weights, ends = edges.weights, np.stack([edges.sources, edges.targets])
        if not directed:
            weights, ends = np.tile(weights, 2), np.hstack([ends, ends[::-1]])
        adjacency = sparse.coo_array((weights, tuple(ends)), shape=(len(edges.labels),) * 2)
        return cls(adjacency, labels=edges.labels, **options)

    def node_index(self, labels: Label | Iterable[Label]) -> Tensor:
        """The node number of a label, or of each of several."""
        if isinstance(labels, (Tensor, np.ndarray)):
            labels = labels.tolist()
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            return torch.tensor(self._number(str(labels)))
        return torch.tensor([self._number(str(label)) for label in labels], dtype=torch.long)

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

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(_RandomBatches(self), batch_size=None, collate_fn=tuple)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._held_out(VAL)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._held_out(TEST)

    def _held_out(self, split: int) -> DataLoader[Any]:
        pairs, seen = self.pairs(split), torch.tensor(sorted(self.landmarks), dtype=torch.long)
        unseen = ~(torch.isin(pairs.source, seen) | torch.isin(pairs.target, seen))
        return loader(*pairs[unseen], batch_size=self.batch_size)

    def _number(self, label: str) -> int:
        if self.labels is None and label.isdecimal() and int(label) < self.num_nodes:
            return int(label)
        if label not in self._numbers:
            examples = self.labels[:3] if self.labels else f"0 to {self.num_nodes - 1}"
            raise KeyError(f"The graph has no node {label!r}. Its labels are like {examples}.")
        return self._numbers[label]


class _RandomBatches(Dataset[tuple[Tensor, ...]]):
    """Batch i follows from the seed, the rank, the epoch and i."""

    def __init__(self, data: GraphDataModule) -> None:
        self.data, self.pairs = data, data.pairs(TRAIN)

    def __len__(self) -> int:
        return self.data.batches_per_epoch

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        trainer = self.data.trainer
        place = (trainer.global_rank, trainer.current_epoch) if trainer else (0, 0)
        rng = np.random.default_rng([self.data.seed, 1, *place, index])
        return self.pairs[
            torch.from_numpy(rng.integers(len(self.pairs), size=self.data.batch_size))
        ]
