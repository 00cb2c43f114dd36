"""The groups of weights that each get one norm: units, tensors, or everything."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from torch_normnets.constraints import precision
from torch_normnets.constraints.selection import Per
from torch_normnets.constraints.sharding import is_sharded
from torch_normnets.constraints.weights import Weight

_LARGE = 2**16


class Groups:
    """Numbers all groups of some weights in one flat tensor.

    Small tensors cost more in calls than in arithmetic, so everything but the passes over the
    weights themselves is done once for all, in buffers whose views are kept.
    """

    def __init__(self, weights: Sequence[Weight], per: Per) -> None:
        self.weights, self.per = weights, per
        self.tensors = [weight.tensor for weight in weights]
        self._signature = _signature(self.tensors)
        self.device = self.tensors[0].device
        dtypes = {precision.measuring_dtype(tensor) for tensor in self.tensors}
        self.dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        self.margin = max(map(precision.margin, self.tensors))
        self._units = [weight.units for weight in weights]
        self.sizes = self._units if per == "unit" else [1] * len(weights)
        """How many groups each weight takes part in."""
        self._ends = list(accumulate(self.sizes))
        self._unit_norms = torch.empty(sum(self._units), dtype=self.dtype, device=self.device)
        self._norm_parts = self._unit_norms.split(self._units)
        self._values = self._unit_norms.new_empty(self._ends[-1])
        self._value_parts = self._values.split(self.sizes)
        # For the usual weight: the axes to reduce, and views of both buffers shaped to match it.
        self._views = [
            (weight.fan_in_dims, weight.spread(norm), weight.spread(value))
            if self._is_plain(weight)
            else None
            for weight, norm, value in zip(
                weights, self._norm_parts, self._value_parts, strict=True
            )
        ]

    def __len__(self) -> int:
        return 1 if self.per == "global" else self._ends[-1]

    def is_current(self, weights: Sequence[Weight]) -> bool:
        """Whether this still describes `weights`, which may have been moved or converted."""
        return weights is self.weights and self._signature == _signature(self.tensors)

    @torch.no_grad()
    def norms(self, p: float, of: Sequence[Tensor | None] | None = None) -> Tensor:
        """The norm of each group of the weights, or of tensors like them; None counts as zero."""
        tensors = self.tensors if of is None else of
        for weight, x, views, out in zip(
            self.weights, tensors, self._views, self._norm_parts, strict=True
        ):
            if x is None:
                out.zero_()
            elif views and p == 2 and weight.mask is None:
                torch.linalg.vector_norm(x, 2, views[0], True, out=views[1])
            else:
                out.copy_(weight.unit_norms(weight.masked(x), p))
        if self.per == "unit":
            return self._unit_norms.clone()
        parts = self._norm_parts if self.per == "tensor" else [self._unit_norms]
        wide = precision.widest(self.device)
        return torch.stack(torch._foreach_norm(parts, p, dtype=wide)).to(self.dtype)

    def for_each(self, per_weight: Sequence[float]) -> Tensor:
        """One number for each weight as one for each group; the global group gets their sum."""
        values = torch.tensor(per_weight, dtype=self.dtype, device="cpu")
        sizes = torch.tensor(self.sizes, device="cpu")
        values = values.sum()[None] if self.per == "global" else values.repeat_interleave(sizes)
        return values.to(self.device)

    def spread(self, values: Tensor) -> list[Tensor]:
        """One number for each group, shaped to broadcast against each weight in turn."""
        self._values.copy_(values)
        return [
            views[2] if views else weight.spread(part.to(weight.tensor.device))
            for weight, views, part in zip(
                self.weights, self._views, self._value_parts, strict=True
            )
        ]

    def by_name(self, values: Tensor) -> dict[str, Tensor]:
        """One number for each group, under its weight's name. The global group's name is empty."""
        if self.per == "global":
            return {"": values}
        return {
            w.name: part for w, part in zip(self.weights, values.split(self.sizes), strict=True)
        }

    def scale_(self, factors: Tensor) -> None:
        """Multiply each group by its factor. On a CPU, factors of 1 cost nothing."""
        spread = self.spread(factors)
        if not factors.is_cpu:  # looking at the factors would make the host wait
            torch._foreach_mul_(self.tensors, spread)
            return
        (changed,) = (self._values != 1).nonzero(as_tuple=True)
        if len(changed) == 0:
            return
        cuts = [0, *torch.searchsorted(changed, torch.tensor(self._ends)).tolist()]
        whole = []
        for i, (start, stop) in enumerate(pairwise(cuts)):
            if start == stop:
                continue
            tensor, few = self.tensors[i], 4 * (stop - start) < self.sizes[i]
            if few and self._views[i] and tensor.numel() >= _LARGE:
                rows, axis = (
                    changed[start:stop] - self._ends[i] + self.sizes[i],
                    self.weights[i].axis,
                )
                scaled = tensor.index_select(axis, rows).mul_(spread[i].index_select(axis, rows))
                tensor.index_copy_(axis, rows, scaled)
            elif self._views[i]:
                whole.append(i)
            else:
                tensor.mul_(spread[i])
        if whole:
            torch._foreach_mul_([self.tensors[i] for i in whole], [spread[i] for i in whole])

    def _is_plain(self, weight: Weight) -> bool:
        x = weight.tensor
        if weight.blocks > 1 or is_sharded(x) or (x.device, x.dtype) != (self.device, self.dtype):
            return False
        return x.ndim > 0 and (not x.is_cpu or precision.is_vectorised(x, 2, weight.fan_in_dims))


def _signature(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    # `Module.to` converts all of a model, so the two ends stand for the rest.
    return [(x.device, x.dtype, x.shape) for x in (tensors[0], tensors[-1])]
