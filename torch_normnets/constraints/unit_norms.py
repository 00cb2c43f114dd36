"""The norms of all hidden units of some weights, in few calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_normnets.constraints import precision
from torch_normnets.constraints.sharding import is_sharded
from torch_normnets.constraints.weights import Weight

SMALL = 2**14
"""A tensor of up to this many entries costs more in calls than in arithmetic."""


@dataclass(frozen=True)
class _Pack:
    """A zero-padded matrix that small weights of similar width are copied into, a unit a row."""

    members: list[int]
    views: list[Tensor]
    matrix: Tensor
    positions: Tensor
    stacks: bool
    """Whether the members need no padding or reshaping."""


class UnitNorms:
    """Fills one flat buffer, `values`, of which `parts` are the views for each weight."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        dtypes = {precision.measuring_dtype(weight.tensor) for weight in weights}
        dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        units = [weight.units for weight in weights]
        self.values = torch.empty(sum(units), dtype=dtype, device=weights[0].tensor.device)
        self.parts = self.values.split(units)
        self._buffers = [weight.layer._buffers for weight in weights]

        widths = defaultdict(list)
        for i, weight in enumerate(weights):
            if self.is_plain(weight) and 0 < weight.tensor.numel() <= SMALL:
                widths[(weight.tensor.numel() // weight.units - 1).bit_length() // 2].append(i)
        positions = torch.arange(len(self.values), device=self.values.device).split(units)
        self._packs = [self._pack(members, positions) for members in widths.values()]
        self.large = sorted(set(range(len(weights))).difference(*widths.values()))
        self._direct = {
            i: (weight.fan_in_dims, weight.spread(self.parts[i]))
            for i, weight in ((i, weights[i]) for i in self.large)
            if self.is_plain(weight)
            and weight.tensor.dtype == dtype
            and precision.is_vectorised(weight.tensor, 2, weight.fan_in_dims)
        }

    def is_plain(self, weight: Weight) -> bool:
        """Whether it is all here, with its units along one axis."""
        x = weight.tensor
        here = not is_sharded(x) and x.device == self.values.device
        return here and weight.blocks == 1 and x.ndim > 0

    def measure_small(self, tensors: Sequence[Tensor], p: float) -> None:
        if any(self._buffers):  # few layers with weights have any, such as a pruning mask
            tensors = [weight.masked(x) for weight, x in zip(self.weights, tensors, strict=True)]
        for pack in self._packs:
            members = [tensors[i] for i in pack.members]
            if pack.stacks:
                torch.cat(members, out=pack.matrix)
            else:
                torch._foreach_copy_(pack.views, members)
            self.values.index_copy_(0, pack.positions, precision.norms(pack.matrix, p, (1,))[:, 0])

    def measure_large(self, i: int, x: Tensor, p: float) -> Tensor:
        weight = self.weights[i]
        if p == 2 and i in self._direct:
            dims, out = self._direct[i]
            torch.linalg.vector_norm(weight.masked(x), 2, dims, True, out=out)
            return self.parts[i]
        return self.parts[i].copy_(weight.unit_norms(weight.masked(x), p))

    def _pack(self, members: list[int], positions: Sequence[Tensor]) -> _Pack:
        weights = [self.weights[i] for i in members]
        units = [weight.units for weight in weights]
        width = max(weight.tensor.numel() // weight.units for weight in weights)
        matrix, views = self.values.new_zeros(sum(units), width), []
        for weight, rows in zip(weights, matrix.split(units), strict=True):
            shape = weight.tensor.movedim(weight.axis, 0).shape
            view = rows[:, : weight.tensor.numel() // weight.units].view(shape)
            views.append(view.movedim(0, weight.axis))
        stacks = all(w.axis == 0 and w.tensor.shape[1:] == (width,) for w in weights)
        return _Pack(members, views, matrix, torch.cat([positions[i] for i in members]), stacks)
