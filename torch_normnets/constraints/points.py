"""Weights as a set sees them: rows, a matrix, or one long vector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_normnets.constraints.selection import Per
from torch_normnets.constraints.sets import ConstraintSet
from torch_normnets.constraints.weights import Weight


class Points:
    """The weights that one call of `ConstraintSet.project` takes."""

    def __init__(self, members: Sequence[Weight], onto: ConstraintSet, per: Per) -> None:
        self.members, self._has_units = members, onto.axes < 2
        self._by_row = per == "unit" or onto.axes == 2

    @classmethod
    def of(cls, weights: Sequence[Weight], onto: ConstraintSet, per: Per) -> list["Points"]:
        if per == "global" and onto.axes > 0 and weights:
            return [cls(weights, onto, per)]
        return [cls([weight], onto, per) for weight in weights]

    def read(self) -> Tensor:
        rows = [weight.as_rows(weight.masked()) for weight in self.members]
        if self._by_row:
            return rows[0]
        flat = [part.reshape(1, -1) for part in rows]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)

    def write(self, points: Tensor) -> None:
        sizes = [weight.tensor.numel() for weight in self.members]
        parts = points.split(sizes, dim=1) if len(sizes) > 1 else [points]
        for weight, part in zip(self.members, parts, strict=True):
            padding = getattr(weight.layer, "padding_idx", None)
            if padding is not None and weight.axis == 0 and self._has_units:
                # A padding row of zeros stands for no token, and is not a unit.
                part = part.reshape(weight.tensor.shape).clone()
                part[padding] *= weight.as_rows(weight.tensor)[padding].any()
            weight.write_rows(part)
