"""Weights as a set sees them: rows, a matrix, or one long vector."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_normnets.constraints.selection import Per, bound_together
from torch_normnets.constraints.sets import ConstraintSet
from torch_normnets.constraints.sharding import is_sharded
from torch_normnets.constraints.weights import Weight

CHUNK_NUMBERS = 2**20
"""Entries that a CPU projects at once, so that the set's temporaries stay in the cache."""


@dataclass(frozen=True)
class Points:
    """The weights that one call of `ConstraintSet.project` takes."""

    members: Sequence[Weight]
    onto: ConstraintSet
    per: Per

    @classmethod
    def of(cls, weights: Sequence[Weight], onto: ConstraintSet, per: Per) -> list["Points"]:
        # A set of single entries binds no weight to another.
        batches = bound_together(weights, per if onto.axes > 0 else "tensor")
        return [cls(members, onto, per) for members in batches]

    def chunks(self) -> list["Points"]:
        """The same points as views of a few units each, where units are independent."""
        weight = self.members[0]
        x, is_special = weight.tensor, weight.mask is not None or _padding_row(weight) is not None
        is_large = x.is_cpu and not is_sharded(x) and x.ndim > 1 and x.numel() > CHUNK_NUMBERS
        separable = self.onto.axes == 0 or (self.onto.axes == 1 and self.per == "unit")
        if is_special or weight.blocks > 1 or not (is_large and separable):
            return [self]
        parts = x.split(max(1, CHUNK_NUMBERS * weight.units // x.numel()), weight.axis)
        return [replace(self, members=[replace(weight, tensor=part)]) for part in parts]

    def read(self) -> Tensor:
        rows = [weight.as_rows(weight.masked()) for weight in self.members]
        if self.per == "unit" or self.onto.axes == 2:
            return rows[0]
        flat = [part.reshape(1, -1) for part in rows]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)

    def write(self, points: Tensor) -> None:
        sizes = [weight.tensor.numel() for weight in self.members]
        parts = points.split(sizes, dim=1) if len(sizes) > 1 else [points]
        for weight, part in zip(self.members, parts, strict=True):
            padding = _padding_row(weight)
            if padding is not None and self.onto.axes < 2:
                # A padding row of zeros stands for no token, and is not a unit.
                part = part.reshape(weight.tensor.shape).clone()
                part[padding] *= weight.as_rows(weight.tensor)[padding].any()
            weight.write_rows(part)


def _padding_row(weight: Weight) -> int | None:
    return getattr(weight.layer, "padding_idx", None) if weight.axis == 0 else None
