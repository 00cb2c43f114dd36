"""Limits on single entries."""

import math

from torch import Tensor

from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.weights.precision import inward


class Box(ConstraintSet):
    """low ≤ xᵢ ≤ high for every entry. Either bound may be infinite.

    Example:
        >>> import torch
        >>> Box(-1, 2).project(torch.tensor([-3.0, 0.5, 3.0]))
        tensor([-1.0000,  0.5000,  2.0000])
    """

    axes = 0

    def __init__(self, low: float, high: float) -> None:
        if not (low <= high and low < math.inf and high > -math.inf):
            raise ValueError(f"Box needs numbers with low <= high, but got {low!r} and {high!r}.")
        self.low, self.high = float(low), float(high)

    @property
    def keeps_zeros(self) -> bool:  # type: ignore[override]
        return self.low <= 0 <= self.high

    @property
    def relative_norm(self) -> float | None:  # type: ignore[override]
        return math.inf if any(0 < abs(x) < math.inf for x in (self.low, self.high)) else None

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(*self.bounds(self._checked(x)))

    def bounds(self, x: Tensor) -> tuple[float, float]:
        """The bounds as the type of `x` can hold them."""
        return inward(self.low, self.high, x), inward(self.high, self.low, x)


class NonNegative(Box):
    """xᵢ ≥ 0 for every entry."""

    def __init__(self) -> None:
        super().__init__(0, math.inf)

    def __repr__(self) -> str:
        return "NonNegative()"
