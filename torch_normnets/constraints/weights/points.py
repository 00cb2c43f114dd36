"""Weights as a set sees them: rows, matrices, or one long vector."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_normnets.constraints.sets import ConstraintSet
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
    start: int = 0
    """Its first unit, if it is a part of a weight."""

    @classmethod
    def of(cls, weights: Sequence[Weight], onto: ConstraintSet, per: Per) -> Iterator["Points"]:
        """Large weights come a few units at a time, where units are independent."""
        axes = onto.axes
        if per == "global" and weights and (axes == 1 or weights[0].first_norms is not None):
            yield cls(weights, axes, per)
            return
        for weight in weights:
            x, size = weight.tensor, precision.CHUNK * (4 if weight.tensor.is_cpu else 16)
            is_large = x.ndim > 1 and x.numel() > size and (x.is_cpu or precision.is_half(x))
            is_plain = weight.mask is None and weight.padding_row is None and weight.stacks == 1
            is_separable = axes < 2 if per == "unit" else axes == 0 and weight.first_norms is None
            if is_large and is_plain and is_separable and not (onto.shape or is_sharded(x)):
                step = max(1, size * weight.units // x.numel())
                for start in range(0, weight.units, step):
                    yield cls([weight.part(slice(start, start + step))], axes, per, start)
            else:
                yield cls([weight], axes, per)

    @property
    def key(self) -> tuple[str, int]:
        """It is the same each time that these points are made."""
        return self.members[0].name, self.start

    @property
    def name(self) -> str:
        """That of its groups in `Groups.by_name`."""
        return "" if self.per == "global" else self.members[0].name

    def own(self, by_name: Mapping[str, Tensor]) -> Tensor:
        """Its part of one number for each group, as a view."""
        values = by_name[self.name]
        return values.narrow(0, self.start, self.members[0].units) if self.per == "unit" else values

    def read(self) -> Tensor:
        first, rows = self.members[0], [weight.read_rows() for weight in self.members]
        if self.axes == 2 and first.pieces > 1:
            return rows[0].unflatten(0, (first.pieces, -1))
        if self.per == "unit" or self.axes == 2:
            return rows[0]
        if self.per == "tensor":
            return rows[0].reshape(first.pieces, -1)
        flat = [part.reshape(1, -1) for part in rows]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)

    def nearest(
        self, onto: ConstraintSet, x: Tensor, scales: Tensor | None, zeros: Tensor | None = None
    ) -> Tensor:
        """The projection of `x`, laid out as by `read`, onto each point's multiple of a set."""
        if scales is None:
            return self._with_padding(x, self._projected(onto, x, zeros))
        x = precision.at_least_single(x)
        scales = _beside(scales, x)
        nearest = self._projected(onto, scaled := x / scales, zeros)
        return self._with_padding(x, x.where(nearest == scaled, nearest * scales))

    def tangent(self, onto: ConstraintSet, gradient: Tensor, scales: Tensor | None) -> Tensor:
        """The part of `gradient` along the set, by the set's own closed form."""
        x = precision.at_least_single(self.read())
        with precision.without_autocast(x):
            return onto.tangent(x if scales is None else x / _beside(scales, x), gradient.to(x))

    def write(self, points: Tensor) -> None:
        for weight, part in self._parts(points):
            weight.write_rows(part)

    def _parts(self, points: Tensor) -> Iterator[tuple[Weight, Tensor]]:
        sizes = [weight.tensor.numel() for weight in self.members]
        parts = points.split(sizes, dim=1) if len(sizes) > 1 else [points]
        return zip(self.members, parts, strict=True)

    def _projected(self, onto: ConstraintSet, x: Tensor, zeros: Tensor | None) -> Tensor:
        if onto.shape:  # its bounds are laid out like the weight
            x = x if zeros is None else x.masked_fill(zeros, 0)
            rows = [w.as_rows(onto.project(w.from_rows(part))) for w, part in self._parts(x)]
            return torch.cat([part.flatten() for part in rows]).view(x.shape)
        with precision.without_autocast(x):
            # A copy, since a user's set may work in place.
            nearest = (
                onto.project(x.clone()) if zeros is None else onto.project_with_zeros(x, zeros)
            )
        if not isinstance(nearest, Tensor):
            raise TypeError(f"{onto}.project must return a tensor, but gave {type(nearest)}.")
        if nearest.shape != x.shape:
            raise ValueError(f"{onto}.project turned {x.shape} into {nearest.shape}.")
        return nearest

    def _with_padding(self, old: Tensor, new: Tensor) -> Tensor:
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


def _beside(scales: Tensor, x: Tensor) -> Tensor:
    return scales.to(x).view(-1, *[1] * (x.ndim - 1))
