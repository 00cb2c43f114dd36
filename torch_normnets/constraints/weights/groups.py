"""The groups of weights that each get one norm: units, tensors, or everything."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from torch_normnets.constraints.weights import precision, sharding
from torch_normnets.constraints.weights.anchor import scales
from torch_normnets.constraints.weights.selection import Per
from torch_normnets.constraints.weights.weight import Weight

Tensors = Sequence[Tensor | None]
"""One tensor for each weight, shaped like this rank's part of it. None stands for zeros."""

_LARGE_BYTES = 2**24


class Groups:
    """Numbers all groups of some weights in one flat tensor, so that they share each call.

    Each rank reduces its part of each weight to rows. Mostly a row is a whole group; else `_index`
    says which group it adds to, and one collective sums all groups over the ranks.
    """

    def __init__(self, weights: Sequence[Weight], per: Per) -> None:
        self.weights, self.per = weights, per
        self._parameters = [weight.tensor for weight in weights]
        self._buffers = [weight.layer._buffers for weight in weights]
        self._mesh = sharding.widest_mesh(self._parameters)
        self.signature = signature(weights)
        tensors = self.tensors()
        self.device = tensors[0].device
        is_wide = any(precision.measuring_dtype(x) == torch.float64 for x in tensors)
        self.dtype = torch.float64 if is_wide else torch.float32
        self.dtypes = {x.dtype for x in tensors}
        self.margin = max(map(precision.margin, tensors))
        self.sizes = [{"unit": w.units, "tensor": w.pieces, "global": 1}[per] for w in weights]
        """How many groups each weight takes part in."""
        pairs = zip(self._parameters, self.sizes, strict=True)
        self.entries = self.for_each([x.numel() / max(1, size) for x, size in pairs])

        self._centers = [sharding.local(w.center) for w in weights if w.center is not None]
        # A CPU gets fresh pages for each large tensor, which costs several times a subtraction.
        self._kept = {
            w: torch.empty_like(x)
            for w, x in zip(weights, tensors, strict=True)
            if w.center is not None and x is w.tensor and x.is_cpu and not self.margin
            if x.nbytes >= _LARGE_BYTES
        }
        self._known: dict[tuple[str, float], Tensor | None] = {}
        self._by_unit = per == "unit" or max(self.sizes) > 1
        self._dims = [w.fan_in_dims if self._by_unit else (*range(w.tensor.ndim),) for w in weights]
        shapes = [
            [1 if dim in dims else n for dim, n in enumerate(x.shape)]
            for x, dims in zip(tensors, self._dims, strict=True)
        ]
        counts = list(map(math.prod, shapes))
        self._rows = torch.empty(sum(counts), dtype=self.dtype, device=self.device)
        self._views = list(map(Tensor.view, self._rows.split(counts), shapes))
        self._direct = [
            x.device == self.device and precision.is_direct(x, 2, dims)
            for x, dims in zip(tensors, self._dims, strict=True)
        ]
        self._is_uniform = len({(x.device, x.dtype) for x in tensors}) == 1
        self._uses_foreach = not self._by_unit and self._is_uniform and not self._rows.is_cpu
        self._uses_foreach &= all(x.numel() > 0 for x in tensors)
        self._index = self._row_groups() if self._mesh or counts != self.sizes else None
        self._are_rows = per == "unit" and self._index is None and self._rows.is_cpu
        self._are_rows &= not self._centers and weights[0].first_norms is None
        self._are_rows &= all(self._direct) and all(
            w.axis == 0 < w.tensor.ndim - 1 for w in weights
        )
        if self._mesh:
            shares = [1 / sharding.copies(x, self._mesh) for x in self._parameters]
            self._shares = self._repeated(shares, counts)

    def __len__(self) -> int:
        return len(self.entries)

    def tensors(self) -> list[Tensor]:
        """This rank's part of each weight."""
        return list(map(sharding.local, self._parameters)) if self._mesh else self._parameters

    def gradients(self, of: Sequence[Weight]) -> list[Tensor | None]:
        """The same for the gradients of those in `of`."""
        wanted = set(of)
        return self.shards(w.tensor.grad if w in wanted else None for w in self.weights)

    def shards(self, xs: Iterable[Tensor | None]) -> list[Tensor | None]:
        """This rank's part of tensors that are laid out like the weights."""
        return list(map(sharding.local, xs) if self._mesh else xs)

    def offsets(self) -> list[Tensor]:
        """The same from their centers, without pruned entries. The next call may reuse them."""
        return list(self._each_offset())

    def are_plain_rows(self) -> bool:
        """Whether each group is an unpruned row of a whole tensor, which a CPU measures quickly."""
        return self._are_rows and not (
            any(self._buffers) and any(w.mask is not None for w in self.weights)
        )

    @torch.no_grad()
    def norms(self, p: float) -> Tensor:
        return self._group_norms(self._each_offset(), p)

    def scales(self, p: float) -> Tensor | None:
        """The first norm of each group, if limits are relative to it."""
        if ("scales", p) not in self._known:
            found = scales(self.weights, self.per, p)
            self._known["scales", p] = None if found is None else found.to(self._rows)
        return self._known["scales", p]

    def relative(self, values: Tensor, p: float, power: float = 1) -> Tensor:
        """`values` over this power of each group's first norm, if limits are relative to it."""
        first = self.scales(p)
        return values if first is None else values / (first if power == 1 else first**power)

    def center_norms(self, p: float) -> Tensor | None:
        """An offset is only as exact as the center that it is added to."""
        if self._centers and ("centers", p) not in self._known:
            self._known["centers", p] = self._group_norms(self._centers, p)
        return self._known.get(("centers", p))

    def dots(self, *pairs: tuple[Tensors, Tensors]) -> Tensor:
        """For each pair, the dot product within each group."""
        return self._merged(torch.stack([self._dots(xs, ys) for xs, ys in pairs]))

    def spread(self, values: Tensor) -> list[Tensor]:
        """One number for each group, shaped to broadcast against each weight in turn."""
        self._rows.copy_(values if self._index is None else values[self._index])
        if self._is_uniform:
            return self._views
        return [view.to(x.device) for view, x in zip(self._views, self.tensors(), strict=True)]

    def scale_(self, factors: Tensor) -> None:
        """Multiply each group's offset by its factor. A factor of 1 changes no bit."""
        if not self._centers:
            self.multiply_(self.tensors(), factors)
        elif not factors.is_cpu or factors.ne(1).any():
            for parts in zip(self.tensors(), self._centers, self.spread(1 - factors), strict=True):
                if not precision.is_half(parts[0]):
                    parts[0].lerp_(parts[1], parts[2].to(parts[0].dtype))
                    continue
                for x, center, share in precision.chunks(*parts):
                    exact = x.float().lerp(center.float(), share.float())
                    x.copy_(precision.rounded_toward(exact, center))

    def multiply_(self, tensors: list[Tensor], factors: Tensor) -> None:
        if self._shares_one_number():
            torch._foreach_mul_(tensors, factors.to(tensors[0].dtype).squeeze())
        elif not factors.is_cpu or (not self.margin and factors.ne(1).any()):
            torch._foreach_mul_(tensors, self.spread(factors))
        elif self.margin:  # a CPU would widen the whole tensor first
            for x, factor in zip(tensors, self.spread(factors), strict=True):
                for part, part_factor in precision.chunks(x, factor):
                    part.mul_(part_factor)

    def add_(self, targets: Tensors, directions: Sequence[Tensor], amounts: Tensor) -> None:
        """Add to each group of `targets` its amount times its direction."""
        present = [(i, x) for i, x in enumerate(targets) if x is not None]
        if present and self._shares_one_number():
            amount = amounts.to(directions[0].dtype).squeeze()
            steps = torch._foreach_mul([directions[i] for i, _ in present], amount)
            torch._foreach_add_([x for _, x in present], steps)
            return
        views = self.spread(amounts)
        for i, x in present:
            parts = x, directions[i], views[i]
            for part, *product in precision.chunks(*parts) if self.margin and x.is_cpu else [parts]:
                part.addcmul_(*product)

    def for_each(self, per_weight: Sequence[float]) -> Tensor:
        """One number for each weight as one for each group; the global group gets their sum."""
        values = self._repeated(per_weight, self.sizes)
        return values.sum(0, keepdim=True) if self.per == "global" else values

    def by_name(self, values: Tensor) -> dict[str, Tensor]:
        """One number for each group, under its weight's name. The global group's name is empty."""
        if self.per == "global":
            return {"": values}
        return dict(zip((w.name for w in self.weights), values.split(self.sizes), strict=True))

    def _shares_one_number(self) -> bool:
        """Only then is a `_foreach` call one kernel. Half precision would round the number."""
        return self._uses_foreach and self.per == "global" and not self.margin

    def _each_offset(self) -> Iterable[Tensor]:
        if not self._centers and not any(self._buffers):  # few layers with weights have any
            return self.tensors()
        return (sharding.local(weight.offset(self._kept.get(weight))) for weight in self.weights)

    def _group_norms(self, xs: Iterable[Tensor], p: float) -> Tensor:
        rows = self._norms(xs, p)
        if self._index is None:
            return precision.norms(rows, p, (0,)) if self.per == "global" else rows.clone()
        if p == math.inf:
            return self._merged(rows[None], largest=True)[0]
        return self._merged(rows[None] ** p)[0] ** (1 / p)

    def _norms(self, xs: Iterable[Tensor | None], p: float) -> Tensor:
        xs = list(xs) if self._uses_foreach else xs
        if self._uses_foreach and all(x is not None for x in xs):
            return torch.stack(torch._foreach_norm(xs, p, dtype=self.dtype))  # type: ignore[arg-type]
        for x, dims, out, direct in zip(xs, self._dims, self._views, self._direct, strict=True):
            if x is None:
                out.zero_()
            elif direct and (p == 2 or not x.is_cpu):
                torch.linalg.vector_norm(x, p, dims, True, dtype=self.dtype, out=out)
            else:
                out.copy_(precision.norms(x, p, dims))
        return self._rows

    def _dots(self, xs: Tensors, ys: Tensors) -> Tensor:
        if xs is ys:
            return self._norms(xs, 2).square()
        if self._uses_foreach and not self.margin and all(x is not None for x in xs):
            # There is no `_foreach_sum`, but Σ z = 2 Σ relu(z) − Σ |z|.
            products = torch._foreach_mul(xs, ys)  # type: ignore[call-overload]
            both = self._norms(products, 1)
            torch._foreach_clamp_min_(products, 0)
            return 2 * self._norms(products, 1) - both
        for x, y, dims, out in zip(xs, ys, self._dims, self._views, strict=True):
            out.zero_() if x is None or y is None else out.copy_(precision.dots(x, y, dims))
        return self._rows.clone()

    def _merged(self, rows: Tensor, largest: bool = False) -> Tensor:
        """`[k, groups]` from `[k, rows]`."""
        if self._index is None:
            return rows.sum(1, keepdim=True) if self.per == "global" else rows
        rows = (rows * self._shares if self._mesh and not largest else rows).T
        merged = rows.new_zeros(len(self), rows.shape[1], dtype=precision.widest(self.device))
        if largest:
            merged.scatter_reduce_(0, self._index[:, None], rows.to(merged), "amax")
        else:  # `index_add_` would add in another order on each GPU
            merged.index_put_((self._index,), rows.to(merged), accumulate=True)
        return (sharding.reduced(merged, self._mesh, largest) if self._mesh else merged).T.to(rows)

    def _row_groups(self) -> Tensor:
        if not self._by_unit:
            return torch.arange(len(self.weights), device=self.device) * (self.per == "tensor")
        starts = zip(self.weights, accumulate([0, *self.sizes]), strict=False)
        parts = []
        for w, start in starts:
            numbers = w.unit_numbers() if self.per == "unit" else w.piece_of(w.unit_numbers())
            parts.append(sharding.local_part(numbers + start, w.tensor, w.fan_in_dims))
        return torch.cat([part.flatten().to(self.device) for part in parts])

    def _repeated(self, values: Sequence[float], counts: Sequence[int]) -> Tensor:
        on_host = torch.tensor(values, dtype=self.dtype, device="cpu")
        return on_host.repeat_interleave(torch.tensor(counts, device="cpu")).to(self.device)


def signature(weights: Sequence[Weight]) -> list[tuple[object, ...]]:
    """Changes if the weights are moved or converted. The two ends stand for the whole model."""
    return [(x.device, x.dtype, x.shape) for x in (weights[0].tensor, weights[-1].tensor)]
