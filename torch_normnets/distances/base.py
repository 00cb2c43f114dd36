"""The base class of learned distances."""

import math

import torch
from torch import Tensor

from torch_normnets.all_pairs import (
    Direction,
    Kernel,
    Neighbours,
    all_pairs,
    check_size,
    topk,
)
from torch_normnets.all_pairs.near_pairs import zero_where_equal
from torch_normnets.axioms import QUASIMETRIC
from torch_normnets.distances.index import Index
from torch_normnets.distances.kernels import ComponentKernel
from torch_normnets.norms.head import Head, is_customised
from torch_normnets.norms.modes import own_precision
from torch_normnets.norms.reductions import length


class Distance(Head):
    """A learned distance: `d(x, y)` = pool(components(embed(x), embed(y))), the cost from x to y.

    Subclass it and write `components`, and `embed` if there is work to do once for each point.
    Each component must be a quasimetric for every value of your parameters; `check_axioms` tests
    that. `pairwise`, `topk`, `index` and the options then come from here.

    Args:
        in_features: Size of the last axis of the inputs.
        components: How many components `components` returns.
        pooling: How they merge: `"sum"`, `"mean"`, `"max"`, `"weighted"` or `"maxmean"`.
        symmetric: Return d(x, y) + d(y, x), unless the components are symmetric already.
        definite: Add λ‖y − x‖₂ with a learned λ > 0.
        learn_gain: Multiply the result by `output_gain`, which starts at 1 and learns the unit of
            the costs. Under Adam it needs a rate of at most 0.01.

    Example:
        >>> class Climb(Distance):
        ...     def components(self, x, y):
        ...         return (y - x).relu()
        >>> Climb(1).pairwise(torch.tensor([[0.0], [2.0]])).tolist()
        [[0.0, 2.0], [0.0, 0.0]]
    """

    axioms = QUASIMETRIC
    _is_featurewise = False
    """See `ComponentKernel`."""

    def __init_subclass__(cls) -> None:
        # It is a fact about the parent's formula, which need not hold for a new one.
        if "components" in vars(cls) and "_is_featurewise" not in vars(cls):
            cls._is_featurewise = False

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
                lambda back: self._one_way(y, x) if back else self._one_way(x, y),
                lambda: length(y - x),
            )

    def pairwise(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The cost from every row of `x` to every row of `y`, which defaults to `x`.

        `[..., N, F]` and `[..., M, F]` give `[..., N, M]`. It is differentiable, and beyond the
        points, the result and their gradients it needs bounded memory in either pass.
        """
        x, y, batch = self._batched(x, x if y is None else y)
        shape = (*batch, x.shape[1], y.shape[1])
        check_size(shape, x)
        with own_precision(x):
            return all_pairs(self._kernel(x), x, y).reshape(shape)

    def topk(
        self, x: Tensor, y: Tensor | None = None, k: int = 10, *, direction: Direction = "from"
    ) -> Neighbours:
        """For each query in `x`, the `k` nearest rows of `y`, nearest first.

        `[..., N, F]` and `[..., M, F]` give `values` and `indices`, both `[..., N, k]`. With
        `direction="from"` the cost is d(query, row), and with `"to"` it is d(row, query). The
        values are differentiable, and of equally near rows the earlier comes first. The full table
        is never held.
        """
        x, y, batch = self._batched(x, x if y is None else y)
        with own_precision(x):
            found = topk(self._kernel(x), x, y, k, direction)
        return Neighbours(*(part.reshape(*batch, x.shape[1], k) for part in found))

    def index(self, gallery: Tensor) -> Index:
        """Embed the rows of `gallery`, `[M, F]`, once, for many searches with the present weights.

        Example:
            >>> from torch_normnets import IQE
            >>> d, gallery, queries = IQE(4), torch.randn(5000, 4), torch.randn(3, 4)
            >>> found = d.index(gallery).topk(queries, k=5)
            >>> torch.equal(found.indices, d.topk(queries, gallery, k=5).indices)
            True
        """
        return Index(self, gallery)

    def _one_way(self, x: Tensor, y: Tensor) -> Tensor:
        """The paired distance before this head's options."""
        value = self.pooling(self.components(self.embed(x), self.embed(y)))
        return zero_where_equal(value, y.detach() - x.detach()) if self._embeds() else value

    def _kernel(self, like: Tensor) -> Kernel:
        """How the all-pairs engine is to compute this head on points of the type of `like`."""
        kernel = self._formula_kernel(like, max(self.pair_width, self.in_features))
        # A hook or another `forward` must not be bypassed, and 16 bits have no digits to lose.
        must_call = self._is_customised() or (kernel.cancels and like.element_size() < 4)
        return kernel.paired() if must_call else kernel

    def _formula_kernel(self, like: Tensor, paired_width: int) -> Kernel:
        return ComponentKernel(self, paired_width, self._embeds(), self._is_featurewise)

    def _is_customised(self) -> bool:
        return is_customised(self, Distance)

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
