"""Interval Quasimetric Embeddings (Wang and Isola, 2022)."""

from typing import Any

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.axioms import QUASIMETRIC
from torch_normnets.distances.base import Distance
from torch_normnets.distances.intervals import union_length
from torch_normnets.norms.layout import difference
from torch_normnets.norms.pooling import PoolingKind


class IQE(Distance):
    """Each component is the length of the union of the intervals [xⱼ, max(xⱼ, yⱼ)] of its features.

    The intervals from x to z lie within those from x to y and from y to z together, which gives
    the triangle inequality. An interval that others cover gets no gradient, so give a table of free
    embeddings a small start and a `component_size` of 1 to 4.

    Args:
        in_features: Size of the last axis of the inputs.
        component_size: Consecutive features in each component. It must divide `in_features`.
            Defaults to 16, or to the largest divisor below that.
        pooling: See `Distance`, also for `symmetric`, `definite` and `learn_gain`.

    Example:
        >>> d = IQE(3, pooling="sum")
        >>> x, y = torch.tensor([0.0, 1.0, 5.0]), torch.tensor([2.0, 3.0, 4.0])
        >>> d(x, y).item()  # [0, 2] and [1, 3]
        3.0
    """

    axioms = QUASIMETRIC | {"homogeneous"}
    _is_featurewise = True

    def __init__(
        self,
        in_features: int,
        *,
        component_size: int | None = None,
        pooling: PoolingKind = "maxmean",
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        size = arguments.divisor("component_size", component_size, in_features, usual=16)
        super().__init__(
            in_features,
            components=in_features // size,
            pooling=pooling,
            symmetric=symmetric,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )
        self.component_size = size

    def components(self, x: Tensor, y: Tensor) -> Tensor:
        if self.component_size == 1:
            return difference(x, y, rectify=True)
        shape = (self.num_components, self.component_size)
        starts, order = x.unflatten(-1, shape).sort(-1)
        if x.ndim == y.ndim == 4 and x.shape[2] == y.shape[1] == 1 and x.shape[0] == y.shape[0]:
            return _all_pairs_lengths(starts, order, y)
        ends = y.unflatten(-1, shape)
        if x.shape != y.shape:
            starts, ends, order = torch.broadcast_tensors(starts, ends, order)
        ends = ends.gather(-1, order)
        return union_length(starts.movedim(-1, 0).contiguous(), ends.movedim(-1, 0).contiguous())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, component_size={self.component_size}"

    def _formula_options(self) -> dict[str, Any]:
        return super()._formula_options() | {"component_size": self.component_size}


def _all_pairs_lengths(starts: Tensor, order: Tensor, y: Tensor) -> Tensor:
    """The same for `starts` and their `order`, `[B, N, 1, C, L]`, and `y`, `[B, 1, M, C × L]`.

    One order serves a whole row of the table, and copying rows is ten times as quick as `gather`.
    """
    batches, height, _, components, size = order.shape
    first = torch.arange(0, batches * components * size, size, device=y.device)
    rows = (order + first.view(batches, 1, 1, components, 1)).mT.flatten()
    ends = y.mT.flatten(0, 2).index_select(0, rows)
    ends = ends.view(batches, height, size, components, y.shape[2]).movedim(2, 0)
    return union_length(starts.permute(4, 0, 1, 3, 2).contiguous(), ends).mT
