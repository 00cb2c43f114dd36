"""Norms that pool Euclidean lengths."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.axioms import SEMINORM
from torch_normnets.norms.base import Norm
from torch_normnets.norms.expansion import can_widen, expanded_lengths, for_expansion
from torch_normnets.norms.layout import difference
from torch_normnets.norms.pooling import PoolingKind
from torch_normnets.norms.reductions import length


class WideNorm(Norm):
    """Pool ‖relu(Wᵢx)‖₂ over components i, or ‖Wᵢx‖₂ if `symmetric`.

    A Euclidean length is convex and grows with each non-negative entry, and relu(Wx) is convex for
    any W, so each component is a seminorm. The symmetric form is that of Pitis et al. (2020). Their
    asymmetric form cannot fit a tilted unit ball; this one can.

    Args:
        in_features: Size of the last axis of the input.
        components: Number of matrices Wᵢ.
        component_size: Rows of each.
        pooling: See `Norm`, also for `symmetric`, `definite` and `learn_gain`.

    Example:
        >>> WideNorm(8)(torch.randn(5, 3, 8)).shape
        torch.Size([5, 3])
    """

    weight: nn.Parameter

    def __init__(
        self,
        in_features: int,
        *,
        components: int = 32,
        component_size: int = 32,
        pooling: PoolingKind = "maxmean",
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        size = arguments.count("component_size", component_size)
        super().__init__(
            in_features,
            embed_features=arguments.count("components", components) * size,
            components=components,
            pooling=pooling,
            symmetric=symmetric,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )
        self.component_size = size
        if symmetric:
            self.axioms = SEMINORM | {"symmetric"}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.weight, std=(self.in_features * self.component_size) ** -0.5)

    def components(self, z: Tensor) -> Tensor:
        return self._lengths(z, scratch=False)

    def extra_repr(self) -> str:
        sizes = f"components={self.num_components}, component_size={self.component_size}"
        return f"{super().extra_repr()}, {sizes}"

    def _formula_options(self) -> dict[str, Any]:
        return super()._formula_options() | {"component_size": self.component_size}

    def _lengths(self, z: Tensor, scratch: bool) -> Tensor:
        return length(self._split(z), dim=-2, rectify=not self.symmetric, scratch=scratch)

    def _split(self, z: Tensor) -> Tensor:
        # Wᵢ is weight[i::components], since a sum over an outer axis is the quicker one.
        return z.unflatten(-1, (self.component_size, self.num_components))

    def _expands(self, x: Tensor) -> bool:
        return self.symmetric and can_widen(x)

    def _block_points(self, z: Tensor, *, as_rows: bool) -> Tensor:
        if not self._expands(z):
            return z
        return for_expansion(self._split(z).permute(0, 3, 1, 2), left=as_rows).transpose(1, 2)

    def _block_components(self, x: Tensor, y: Tensor) -> Tensor:
        if x.ndim == 3:
            return self._lengths(difference(x.unsqueeze(2), y.unsqueeze(1)), scratch=True)
        return expanded_lengths(x.transpose(1, 2), y.transpose(1, 2)).movedim(1, -1)

    def _block_width(self, x: Tensor) -> int:
        return 4 * self.num_components if self._expands(x) else self.pair_width


class MahalanobisNorm(WideNorm):
    """‖Wx‖₂: a symmetric Wide Norm with one component, whose unit ball is an ellipsoid.

    Args:
        in_features: Size of the last axis of the input.
        rank: Rows of W. Defaults to `in_features`.
        definite: Add λ‖x‖₂ with a learned λ > 0, since W may be singular.
        learn_gain: See `Norm`.

    Example:
        >>> norm = MahalanobisNorm(2)
        >>> _ = torch.nn.init.eye_(norm.weight)
        >>> norm(torch.tensor([3.0, 4.0])).item()
        5.0
    """

    def __init__(
        self,
        in_features: int,
        *,
        rank: int | None = None,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments.count("in_features", in_features)
        super().__init__(
            in_features,
            components=1,
            component_size=in_features if rank is None else arguments.count("rank", rank),
            pooling="sum",
            symmetric=True,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )

    def extra_repr(self) -> str:
        return f"{self.in_features}, rank={self.component_size}, definite={self.definite}"
