"""The norm of a polytope."""

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.axioms import SEMINORM
from torch_normnets.norms.base import Norm


class PolyhedralNorm(Norm):
    """relu(maxᵢ aᵢ·x), or maxᵢ |aᵢ·x| if `symmetric`.

    A maximum of linear functions is convex and homogeneous. The unit ball is the polytope with
    facets aᵢ·x ≤ 1, so any polytope's norm has an exact representation. The aᵢ are the rows of
    `weight`.

    Args:
        in_features: Size of the last axis of the input.
        facets: Number of vectors aᵢ. Defaults to 64, or twice `in_features` if that is more.
        symmetric: Give each facet a mirror image.
        definite: See `Norm`, also for `learn_gain`.

    Example:
        >>> norm = PolyhedralNorm(2, facets=2, symmetric=True)
        >>> _ = torch.nn.init.eye_(norm.weight)  # the maximum norm
        >>> norm(torch.tensor([3.0, -4.0])).item()
        4.0
    """

    def __init__(
        self,
        in_features: int,
        *,
        facets: int | None = None,
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if facets is None:
            facets = max(64, 2 * arguments.count("in_features", in_features))
        super().__init__(
            in_features,
            embed_features=arguments.count("facets", facets),
            components=facets,
            pooling="max",
            symmetric=symmetric,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )
        if symmetric:
            self.axioms = SEMINORM | {"symmetric"}

    def components(self, z: Tensor) -> Tensor:
        return z.abs() if self.symmetric else z.relu()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, facets={self.num_components}"
