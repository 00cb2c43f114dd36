"""Poisson Quasimetric Embeddings (Wang and Isola, 2022), in the Lebesgue half-line form."""

from typing import Any

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.distances.base import Distance
from torch_normnets.norms.layout import difference, features_last, in_memory_order


class PQE(Distance):
    """Σᵢ |αᵢ| (1 − exp(−meanⱼ relu(yᵢⱼ − xᵢⱼ))).

    The mean is a quasimetric, and 1 − exp(−t) is concave, increasing and zero at zero. The distance
    is at most Σ |αᵢ| times the gain, and both start at 1.

    Args:
        in_features: Size of the last axis of the inputs.
        component_size: Consecutive features in each component. It must divide `in_features`.
            Defaults to 4, or to the largest divisor below that.
        symmetric: See `Distance`, also for `definite` and `learn_gain`.

    Example:
        >>> round(PQE(4)(torch.zeros(4), torch.ones(4)).item(), 4)  # 1 - 1/e
        0.6321
    """

    _is_featurewise = True

    def __init__(
        self,
        in_features: int,
        *,
        component_size: int | None = None,
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        size = arguments.divisor("component_size", component_size, in_features, usual=4)
        super().__init__(
            in_features,
            components=in_features // size,
            pooling="weighted",
            symmetric=symmetric,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )
        self.component_size = size

    def components(self, x: Tensor, y: Tensor) -> Tensor:
        rises, dim = in_memory_order(difference(x, y, rectify=True))
        sums = rises.unflatten(dim, (self.num_components, self.component_size)).sum(dim)
        return features_last(-sums.mul_(-1 / self.component_size).expm1_(), dim)

    def _formula_options(self) -> dict[str, Any]:
        return super()._formula_options() | {"component_size": self.component_size}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, component_size={self.component_size}"
