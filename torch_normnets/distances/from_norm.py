"""Distances that measure y − x with a learned norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.distances.base import Distance
from torch_normnets.distances.near_pairs import zero_where_equal
from torch_normnets.norms import Norm
from torch_normnets.norms.expansion import can_widen
from torch_normnets.norms.head import is_customised
from torch_normnets.norms.reductions import is_exporting, length, smallest


class NormDistance(Distance):
    """d(x, y) = norm(y − x). It has the norm's guarantees, and is invariant to translation.

    Args:
        norm: Any `Norm`.
        symmetric: See `Distance`, also for `definite`. Options that `norm` has carry over.
        device: Where to move `norm`, and likewise `dtype`. By default it stays as it is.

    Example:
        >>> from torch_normnets import DeepNorm
        >>> d = NormDistance(DeepNorm(8))
        >>> d.pairwise(torch.randn(3, 8)).diagonal().tolist()
        [0.0, 0.0, 0.0]
    """

    def __init__(
        self,
        norm: Norm,
        *,
        symmetric: bool = False,
        definite: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(norm, Norm):
            raise TypeError(
                f"{type(self).__name__} needs a Norm, such as DeepNorm(64), but got "
                f"{type(norm).__name__}, for which nothing can be guaranteed."
            )
        like = next(norm.to(device=device, dtype=dtype).parameters(), None)
        super().__init__(
            norm.in_features,
            symmetric=symmetric,
            definite=definite and not norm.definite,
            learn_gain=False,
            device=device if like is None else like.device,
            dtype=dtype if like is None else like.dtype,
        )
        self.norm = norm
        self.axioms, self.pair_width = norm.guarantees, norm.pair_width

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.norm.reset_parameters()

    def embed(self, x: Tensor) -> Tensor:
        return self.norm.embed(x)

    def _gain_holder(self) -> Norm:
        return self.norm

    def _pool(self, components: Tensor) -> Tensor:
        return self.norm.pooling(components)

    def _one_way(self, x: Tensor, y: Tensor) -> Tensor:
        return self.norm(y - x)

    def _traced_table(self, x: Tensor, y: Tensor) -> Tensor:
        """With no search for near pairs, embedding first takes float64 to lose no digits."""
        weight = self.norm.weight
        is_plain = type(self.norm).embed is Norm.embed and not self._is_opaque()
        if weight is None or not (is_plain and can_widen(x)) or is_exporting():
            return self._broadcast(x, y)
        rows, columns = (nn.functional.linear(side.double(), weight.double()) for side in (x, y))
        z, step = (columns.unsqueeze(1) - rows.unsqueeze(2)).to(x.dtype), y[:, None] - x[:, :, None]
        value = self._with_options(
            self.norm._measure(step, z, self._pool),
            back=lambda: self.norm._measure(step, -z, self._pool),
            euclidean=lambda: length(step),
        )
        return zero_where_equal(value, step)

    def _grid_embed(self, points: Tensor, centred: Tensor) -> Tensor:
        return self.norm.embed(centred)

    def _one_way_side(self, embedded: Tensor, centred: Tensor, *, left: bool) -> list[Tensor]:
        side = [self.norm._grid_side(embedded, left=left)]
        return side + self._euclidean_side(centred, left=left) if self.norm.definite else side

    def _one_way_grid(self, x: Sequence[Tensor], y: Sequence[Tensor]) -> Tensor:
        return self.norm._with_options(
            self._pool(self.norm._grid_components(x[0], y[0])),
            back=lambda: self._pool(self.norm._grid_components(-x[0], -y[0])),
            euclidean=lambda: self._euclidean_grid(x[1], y[1]),
        )

    def _grid_width(self, x: Tensor) -> int:
        subtracts = "definite" in self.guarantees and not can_widen(x)
        return max(self.norm._grid_width(x), self.in_features if subtracts else 1)

    def _is_opaque(self) -> bool:
        return super()._is_opaque() or is_customised(self.norm, Norm)


class ConcaveDistance(NormDistance):
    """The Neural Metric of Pitis et al. (2020): each component h becomes minⱼ(mⱼh + bⱼ).

    With b₀ = 0 and m, b ≥ 0, that map is concave, non-decreasing and zero at zero, so it keeps the
    triangle inequality. It gives up homogeneity: far points can be nearer than a norm would allow.
    The parameters are the gaps between the knots and the slope that is lost at each, so every
    piece is the minimum somewhere, whatever their values.

    Args:
        norm: Any `Norm` that is written through `components`.
        pieces: Linear pieces in each component's map.
        symmetric: See `NormDistance`, also for `definite`.

    Example:
        >>> from torch_normnets import WideNorm
        >>> d = ConcaveDistance(WideNorm(4))
        >>> x, y = torch.zeros(4), torch.ones(4)
        >>> bool(d(x, 10 * y) < 10 * d(x, y))
        True
    """

    def __init__(
        self,
        norm: Norm,
        *,
        pieces: int = 5,
        symmetric: bool = False,
        definite: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(norm, symmetric=symmetric, definite=definite, device=device, dtype=dtype)
        if type(norm).forward is not Norm.forward:
            raise TypeError(
                f"ConcaveDistance bends a norm's components, but {type(norm).__name__} overrides "
                "forward. Write it through components(z), or use NormDistance."
            )
        self.pieces = arguments.count("pieces", pieces)
        self.axioms = self.axioms - {"homogeneous"}
        self.pair_width = max(self.pair_width, pieces * norm.num_components)
        like = next(norm.parameters(), torch.empty(0, device=device, dtype=dtype))
        self.slope_drops = nn.Parameter(like.new_empty(pieces, norm.num_components))
        self.knot_gaps = nn.Parameter(like.new_empty(pieces - 1, norm.num_components))
        self._reset_pieces()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_pieces()

    def lines(self) -> tuple[Tensor, Tensor]:
        """The slopes m and the offsets b, both `[pieces, components]`."""
        drops = self.slope_drops.abs()
        slopes = drops.flip(0).cumsum(0).flip(0)
        offsets = (drops[:-1] * self.knot_gaps.abs().cumsum(0)).cumsum(0)
        return slopes, nn.functional.pad(offsets, (0, 0, 1, 0))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pieces={self.pieces}"

    @torch.no_grad()
    def _reset_pieces(self) -> None:
        # A fresh norm's components are about 1 on standardised inputs.
        self.knot_gaps.fill_(1 / max(1, self.pieces - 1))
        self.slope_drops.fill_(0.5 / max(1, self.pieces - 1))[-1] = 0.5

    def _pool(self, components: Tensor) -> Tensor:
        slopes, offsets = self.lines()
        lines = torch.addcmul(offsets, components.unsqueeze(-2), slopes)
        return self.norm.pooling(smallest(lines, dim=-2))

    def _one_way(self, x: Tensor, y: Tensor) -> Tensor:
        step = y - x
        return self.norm._measure(step, self.norm.embed(step), self._pool)

    def _grid_width(self, x: Tensor) -> int:
        return max(super()._grid_width(x), self.pieces * self.norm.num_components)
