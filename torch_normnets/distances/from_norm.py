"""Distances that measure y − x with a learned norm."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.all_pairs import Kernel
from torch_normnets.distances.base import Distance
from torch_normnets.distances.kernels import NormKernel
from torch_normnets.norms.base import Bend, Norm
from torch_normnets.norms.head import is_customised
from torch_normnets.norms.reductions import smallest


class NormDistance(Distance):
    """d(x, y) = norm(y − x). It has the norm's guarantees and gain, and ignores translation.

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

    def _one_way(self, x: Tensor, y: Tensor) -> Tensor:
        bend = self._bend()
        return self.norm(y - x) if bend is None else self.norm(y - x, bend=bend)

    def _from_components(
        self, components: Callable[[bool], Tensor], euclidean: Callable[[], Tensor]
    ) -> Tensor:
        """The distance, where `components(back)` gives those of y − x, or of x − y if `back`."""

        def one_way(back: bool) -> Tensor:
            return self.norm._from_components(
                lambda negated: components(negated != back), euclidean, self._bend()
            )

        return self._with_options(one_way, euclidean)

    def _bend(self) -> Bend | None:
        return None

    def _formula_kernel(self, like: Tensor, paired_width: int) -> Kernel:
        return NormKernel(self, paired_width, like, least_width=1)

    def _is_customised(self) -> bool:
        return super()._is_customised() or is_customised(self.norm, Norm)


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

    def _bend(self) -> Bend:
        slopes, offsets = self.lines()
        return lambda h: smallest(torch.addcmul(offsets, h.unsqueeze(-2), slopes), dim=-2)

    def _formula_kernel(self, like: Tensor, paired_width: int) -> Kernel:
        return NormKernel(self, paired_width, like, self.pieces * self.norm.num_components)
