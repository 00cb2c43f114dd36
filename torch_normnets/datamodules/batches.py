"""Loaders for tensors that are already in memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset


class _Rows(TensorDataset):
    """Fetches a batch with one indexing operation, not one for each row."""

    def __getitems__(self, indices: Sequence[int]) -> tuple[Tensor, ...]:
        rows = torch.as_tensor(indices)
        return tuple(tensor[rows] for tensor in self.tensors)


def loader(*tensors: Tensor, batch_size: int, shuffle_seed: int | None = None) -> DataLoader[Any]:
    """Batches of rows. It leaves torch's global random state alone."""
    return DataLoader(
        _Rows(*tensors),
        batch_size=batch_size,
        shuffle=shuffle_seed is not None and batch_size < len(tensors[0]),
        collate_fn=tuple,
        generator=torch.Generator().manual_seed(shuffle_seed or 0),
    )
