"""The base class of learned norms."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_normnets.axioms import SEMINORM
from torch_normnets.norms.head import Head
from torch_normnets.norms.layout import difference
from torch_normnets.norms.modes import own_precision
from torch_normnets.norms.pooling import PoolingKind
from torch_normnets.norms.reductions import length

Bend = Callable[[Tensor], Tensor]


class Norm(Head):
    """A learned norm, `[..., in_features] -> [...]`: pool(components(Wx)).

    Subclass it and write `components`. Each must be non-negative, convex and positively
    homogeneous for every value of your parameters; `check_axioms` tests that.

    Args:
        in_features: Size of the last axis of the input.
        embed_features: Rows of the free matrix W, which is `self.weight`. `None` leaves W out.
        components: How many components `components` returns.
        pooling: How they merge: `"sum"`, `"mean"`, `"max"`, `"weighted"` or `"maxmean"`.
        symmetric: Return ‖x| + ‖−x|, unless the components are symmetric already.
        definite: Add λ‖x‖₂ with a learned λ > 0.
        learn_gain: Multiply the result by `output_gain`, which starts at 1 and learns the unit of
            the costs. Under Adam it needs a rate of at most 0.01.

    Example:
        >>> class Uphill(Norm):
        ...     def components(self, z):
        ...         return z.relu()
        >>> Uphill(2, components=2)(torch.tensor([[3.0, -1.0], [1.0, 1.0]])).tolist()
        [3.0, 2.0]
    """

    axioms = SEMINORM
    weight: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        *,
        embed_features: int | None = None,
        components: int = 1,
        pooling: PoolingKind = "sum",
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features,
            components=components,
            pooling=pooling,
            symmetric=symmetric,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )
        if embed_features is None:
            self.register_parameter("weight", None)
        else:
            empty = torch.empty(embed_features, in_features, device=device, dtype=dtype)
            self.weight = nn.Parameter(empty)
            self.pair_width = embed_features
        Norm.reset_parameters(self)

    def __init_subclass__(cls) -> None:
        # A parent's short cuts stand for the parent's formula, so a new formula goes without them.
        if "components" in vars(cls):
            for name in ("_block_points", "_block_components", "_block_width"):
                if name not in vars(cls):
                    setattr(cls, name, getattr(Norm, name))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.weight is not None:
            nn.init.normal_(self.weight, std=self.in_features**-0.5)

    def embed(self, x: Tensor) -> Tensor:
        """The linear part, `[..., in_features] -> [..., E]`. `pairwise` runs it once per point."""
        return x if self.weight is None else nn.functional.linear(x, self.weight)

    def components(self, z: Tensor) -> Tensor:
        """The components `[..., C]` of embedded vectors `[..., E]`."""
        raise NotImplementedError(f"{type(self).__name__} must define components(z).")

    def forward(self, x: Tensor, *, bend: Bend | None = None) -> Tensor:
        """The norm of `x`. `ConcaveDistance` passes `bend`, a map to apply to the components."""
        x = self._checked(x)
        with own_precision(x):
            z = self.embed(x)
            return self._from_components(
                lambda back: self.components(-z if back else z), lambda: length(x), bend
            )

    def _from_components(
        self,
        components: Callable[[bool], Tensor],
        euclidean: Callable[[], Tensor],
        bend: Bend | None,
    ) -> Tensor:
        """The norm of x, where `components(back)` gives those of x, or of −x if `back`."""
        return self._with_options(
            lambda back: self.pooling(components(back) if bend is None else bend(components(back))),
            euclidean,
        )

    def _block_points(self, z: Tensor, *, as_rows: bool) -> Tensor:
        """Embedded points `[B, P, E]` as `_block_components` wants them."""
        return z

    def _block_components(self, x: Tensor, y: Tensor) -> Tensor:
        """The components `[B, N, M, C]` of every y − x."""
        return self.components(difference(x.unsqueeze(2), y.unsqueeze(1)))

    def _block_width(self, x: Tensor) -> int:
        """How many numbers `_block_components` holds for each pair."""
        return self.pair_width
