"""Weights as a set sees them: rows, matrices, or one long vector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_normnets.constraints.weights import precision
from torch_normnets.constraints.weights.selection import Per
from torch_normnets.constraints.weights.sharding import is_sharded
from torch_normnets.constraints.weights.weight import Weight


@dataclass(frozen=True)
class Points:
    """The weights that one call of `ConstraintSet.project` takes, for a set of so many `axes`."""

    members: Sequence[Weight]
    axes: int
    per: Per

    @classmethod
    def of(cls, weights: Sequence[Weight], axes: int, per: Per) -> Iterator["Points"]:
        """Large weights come a few units at a time, where units are independent."""
        if per == "global" and weights and (axes == 1 or weights[0].first_norms is not None):
            yield cls(weights, axes, per)
            return
        for weight in weights:
            x, size = weight.tensor, precision.CHUNK * (4 if weight.tensor.is_cpu else 16)
            is_large = x.ndim > 1 and x.numel() > size and (x.is_cpu or precision.is_half(x))
            is_plain = weight.mask is None and weight.padding_row is None and weight.stacks == 1
            is_separable = axes < 2 if per == "unit" else axes == 0 and weight.first_norms is None
            if is_large and is_plain and is_separable and not is_sharded(x):
                step = max(1, size * weight.units // x.numel())
                for start in range(0, weight.units, step):
                    yield cls([weight.part(slice(start, start + step))], axes, per)
            else:
                yield cls([weight], axes, per)

    def read(self) -> Tensor:
        first, rows = self.members[0], [weight.read_rows() for weight in self.members]
        if self.axes == 2 and (count := first.matrices * first.blocks) > 1:
            return rows[0].unflatten(0, (count, -1))
        if self.per == "unit" or self.axes == 2:
            return rows[0]
        if first.blocks > 1:
            return rows[0].reshape(first.matrices, first.blocks, -1).transpose(0, 1).flatten(1)
        flat = [part.reshape(1, -1) for part in rows]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)

    def with_padding(self, old: Tensor, new: Tensor) -> Tensor:
        """`new`, but a padding row of zeros in `old` stays so: it stands for no token."""
        start = 0
        for weight in self.members if self.axes < 2 else ():
            if weight.padding_row is not None:
                width, new = (
                    weight.tensor.shape[1],
                    new.clone(memory_format=torch.contiguous_format),
                )
                row = slice(
                    start + weight.padding_row * width, start + (weight.padding_row + 1) * width
                )
                new.view(-1)[row] *= old.reshape(-1)[row].any()
            start += weight.tensor.numel()
        return new

    def write(self, points: Tensor) -> None:
        first = self.members[0]
        if self.per == "tensor" and self.axes < 2 and first.blocks > 1:
            points = points.reshape(first.blocks, first.matrices, -1).transpose(0, 1)
        sizes = [weight.tensor.numel() for weight in self.members]
        parts = points.split(sizes, dim=1) if len(sizes) > 1 else [points]
        for weight, part in zip(self.members, parts, strict=True):
            weight.write_rows(part)
