"""The base class of learned distances."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.axioms import QUASIMETRIC
from torch_normnets.distances.all_pairs import all_pairs, in_row_chunks
from torch_normnets.distances.near_pairs import zero_where_equal
from torch_normnets.distances.nearest import nearest
from torch_normnets.norms.expansion import can_widen, expanded_lengths, for_expansion
from torch_normnets.norms.head import Head, is_customised, own_precision
from torch_normnets.norms.reductions import length

Direction = Literal["from", "to"]

MAX_TABLE_BYTES = 2**36
"""The largest result that `pairwise` agrees to allocate: 64 GiB."""


class Neighbours(NamedTuple):
    values: Tensor
    indices: Tensor


class Distance(Head):
    """A learned distance: `d(x, y)` = pool(components(embed(x), embed(y))), the cost from x to y.

    Subclass it and write `components`, and `embed` if there is work to do once for each point.
    Each component must be a quasimetric for every value of your parameters; `check_axioms` tests
    that. `pairwise`, `topk` and the options then come from here.

    Args:
        in_features: Size of the last axis of the inputs.
        components: How many components `components` returns.
        pooling: How they merge: `"sum"`, `"mean"`, `"max"`, `"weighted"` or `"maxmean"`.
        symmetric: Return d(x, y) + d(y, x), unless the components are symmetric already.
        definite: Add λ‖y − x‖₂ with a learned λ > 0.
        learn_gain: Multiply the result by `output_gain`, which starts at 1 and learns the unit of
            the costs. Under Adam it needs a rate of at most 0.03.

    Example:
        >>> class Climb(Distance):
        ...     def components(self, x, y):
        ...         return (y - x).relu()
        >>> Climb(1).pairwise(torch.tensor([[0.0], [2.0]]))
        tensor([[0., 2.],
                [0., 0.]])
    """

    axioms = QUASIMETRIC
    _columns_innermost = False
    """Lay blocks out with the columns of the table, not the features, adjacent in memory."""

    def embed(self, x: Tensor) -> Tensor:
        """The features of each point, `[..., in_features] -> [..., E]`. By default, itself."""
        return x

    def components(self, x: Tensor, y: Tensor) -> Tensor:
        """The components `[..., C]` between embedded points `[..., E]`, which broadcast."""
        raise NotImplementedError(f"{type(self).__name__} must define components(x, y).")

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """The cost from each `x` to its `y`. Both are `[..., in_features]`, and they broadcast."""
        x, y = self._checked_pair(x, y)
        with own_precision(x):
            return self._with_options(
                self._one_way(x, y),
                back=lambda: self._one_way(y, x),
                euclidean=lambda: length(y - x),
            )

    def pairwise(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The cost from every row of `x` to every row of `y`, which defaults to `x`.

        `[..., N, F]` and `[..., M, F]` give `[..., N, M]`. It is differentiable, and beyond the
        points, the result and their gradients it needs bounded memory in either pass.
        """
        x, y, batch = self._batched(x, x if y is None else y)
        shape = (*batch, x.shape[1], y.shape[1])
        if not torch.compiler.is_compiling():
            _check_table_size(shape, x)
        with own_precision(x):
            return all_pairs(self, x, y).reshape(shape)

    def topk(
        self, x: Tensor, y: Tensor | None = None, k: int = 10, *, direction: Direction = "from"
    ) -> Neighbours:
        """For each query in `x`, the `k` nearest rows of `y`, nearest first.

        `[..., N, F]` and `[..., M, F]` give `values` and `indices`, both `[..., N, k]`. With
        `direction="from"` the cost is d(query, row), and with `"to"` it is d(row, query). The
        values are differentiable. The full table is never held.
        """
        outward = arguments.one_of("direction", direction, get_args(Direction)) == "from"
        x, y, batch = self._batched(x, x if y is None else y)
        if arguments.count("k", k) > y.shape[1]:
            raise ValueError(f"k={k}, but there are only {y.shape[1]} rows to choose from.")
        _check_table_size((*batch, x.shape[1], k), x)

        def table(queries: Tensor, gallery: Tensor) -> Tensor:
            return (
                self.pairwise(queries, gallery) if outward else self.pairwise(gallery, queries).mT
            )

        indices = nearest(table, x.detach(), y.detach(), k)

        def costs(rows: Tensor) -> Tensor:
            batches = torch.arange(len(y), device=y.device)[:, None, None]
            queries, found = x[:, rows[0], None], y[batches, indices[:, rows[0]]]
            return self(queries, found) if outward else self(found, queries)

        rows = torch.arange(x.shape[1], device=x.device)[None]
        numbers = 8 * len(x) * k * max(self.pair_width, self.in_features)
        values, order = in_row_chunks(costs, rows, numbers).sort(stable=True, dim=-1)
        shape = (*batch, x.shape[1], k)
        return Neighbours(values.reshape(shape), indices.gather(-1, order).reshape(shape))

    def _one_way(self, x: Tensor, y: Tensor) -> Tensor:
        """The paired distance before this head's options."""
        value = self.pooling(self.components(self.embed(x), self.embed(y)))
        return zero_where_equal(value, y.detach() - x.detach()) if self._embeds() else value

    def _broadcast(self, x: Tensor, y: Tensor) -> Tensor:
        """A block `[B, N, M]` of the table, from the paired call."""
        return self(x.unsqueeze(2), y.unsqueeze(1))

    def _traced_table(self, x: Tensor, y: Tensor) -> Tensor:
        """The same in the quickest way that has no branch on the values of the points."""
        return self._broadcast(x, y)

    def _grid_embed(self, points: Tensor, centred: Tensor) -> Tensor:
        """`centred` holds the same points, moved to near the origin."""
        return self.embed(points)

    def _grid_side(self, embedded: Tensor, centred: Tensor, *, left: bool) -> list[Tensor]:
        """What `_grid` needs of the points `[B, P, F]` in `centred`, as tensors `[B, P, ...]`."""
        side = self._one_way_side(embedded, centred, left=left)
        return side + self._euclidean_side(centred, left=left) if self.definite else side

    def _grid(self, x: Sequence[Tensor], y: Sequence[Tensor]) -> Tensor:
        """A block `[B, N, M]` of the table."""
        return self._with_options(
            self._one_way_grid(x, y),
            back=lambda: self._one_way_grid(y, x).mT,
            euclidean=lambda: self._euclidean_grid(x[-1], y[-1]),
        )

    def _one_way_side(self, embedded: Tensor, centred: Tensor, *, left: bool) -> list[Tensor]:
        return [embedded if left else self._as_columns(embedded)]

    def _one_way_grid(self, x: Sequence[Tensor], y: Sequence[Tensor]) -> Tensor:
        rows, columns = x[0].contiguous(), self._as_columns(y[0])
        return self.pooling(self.components(rows.unsqueeze(2), columns.unsqueeze(1)))

    def _euclidean_side(self, centred: Tensor, *, left: bool) -> list[Tensor]:
        return [for_expansion(centred, left=left) if can_widen(centred) else centred]

    def _euclidean_grid(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[-1] == self.in_features:
            return length(y.unsqueeze(1) - x.unsqueeze(2))
        return expanded_lengths(x, y)

    def _as_columns(self, points: Tensor) -> Tensor:
        needs_copy = self._columns_innermost and points.stride(1) != 1
        return points.mT.contiguous().mT if needs_copy else points

    def _grid_width(self, x: Tensor) -> int:
        return self.pair_width

    def _is_opaque(self) -> bool:
        return is_customised(self, Distance)

    def _cancels(self) -> bool:
        """Whether `_grid` is less exact than the paired call for near or equal points."""
        return self.definite or self._embeds()

    def _embeds(self) -> bool:
        return type(self).embed is not Distance.embed

    def _checked_pair(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self._checked(x), self._checked(y)
        if x.dtype != y.dtype:
            dtype = torch.promote_types(x.dtype, y.dtype)
            return x.to(dtype), y.to(dtype)
        return x, y

    def _batched(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        """Both sets with exactly one batch axis, and the batch shape that it stands for."""
        x, y = self._checked_pair(x, y)
        if x.ndim < 2 or y.ndim < 2:
            raise ValueError(
                f"Expected sets of points [..., N, {self.in_features}], but got shapes "
                f"{list(x.shape)} and {list(y.shape)}. Use x[None] for a single point."
            )
        batch = x.shape[:-2]
        if batch != y.shape[:-2]:
            batch = torch.broadcast_shapes(batch, y.shape[:-2])

        def flat(points: Tensor) -> Tensor:
            if not batch:
                return points.unsqueeze(0)
            return points.expand(*batch, -1, -1).reshape(math.prod(batch), *points.shape[-2:])

        rows = flat(x)
        return rows, rows if y is x else flat(y), tuple(batch)


def _check_table_size(shape: tuple[int, ...], like: Tensor) -> None:
    size = math.prod(shape) * like.element_size()
    if size > MAX_TABLE_BYTES:
        raise ValueError(
            f"A table of shape {list(shape)} takes {size / 2**30:,.0f} GiB, over the limit of "
            f"{MAX_TABLE_BYTES // 2**30} GiB. Use topk with a small k, or loop over chunks of x."
        )
