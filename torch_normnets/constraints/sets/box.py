"""Limits on single entries."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.weights.precision import inward

Bound = float | Sequence[Any] | Tensor


class Box(ConstraintSet):
    """low ≤ xᵢ ≤ high for every entry. Either bound may be infinite.

    A bound is a number, or a list or tensor that broadcasts against the weight as it is stored.

    Example:
        >>> Box(-1, 2).project(torch.tensor([-3.0, 0.5, 3.0]))
        tensor([-1.0000,  0.5000,  2.0000])
        >>> Box([-math.inf, 0], math.inf).project(torch.tensor([[-1.0, -2.0]]))
        tensor([[-1.,  0.]])
    """

    axes = 0
    is_convex_or_smooth = True
    low: Bound
    high: Bound

    def __init__(self, low: Bound, high: Bound) -> None:
        self._assign(low, high)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("low", "high"):
            self._assign(**{"low": self.low, "high": self.high, name: value})
        else:
            super().__setattr__(name, value)

    def _assign(self, low: Bound, high: Bound) -> None:
        try:
            lows, highs = _as_tensor(low), _as_tensor(high)
            bounds = torch.stack(torch.broadcast_tensors(lows, highs))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                "Box needs numbers, or lists or tensors of them that broadcast against each "
                f"other, but got {low!r} and {high!r}."
            ) from error
        if not ((lows <= highs) & (lows < math.inf) & (highs > -math.inf)).all():
            raise ValueError(
                "Box needs numbers with low <= high, and a finite number between them, but got "
                f"{low!r} and {high!r}."
            )
        vars(self).update(low=lows.tolist(), high=highs.tolist())
        self._bounds = bounds
        self._rounded: dict[tuple[torch.device, torch.dtype], tuple[Any, Any]] = {}

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(self._bounds.shape[1:])

    @property
    def keeps_zeros(self) -> bool:  # type: ignore[override]
        lows, highs = self._bounds
        return bool((lows <= 0).all() and (highs >= 0).all())

    @property
    def relative_norm(self) -> float | None:  # type: ignore[override]
        return math.inf if self._bounds.nan_to_num(posinf=0, neginf=0).any() else None

    def project(self, x: Tensor) -> Tensor:
        return x.clamp(*self.bounds(self._checked(x)))

    def bounds(self, x: Tensor) -> tuple[Any, Any]:
        """The bounds as the type of `x` can hold them: two numbers, or two tensors beside it."""
        if (key := (x.device, x.dtype)) not in self._rounded:
            lows, highs = self._bounds
            both = torch.stack([inward(lows, highs, x.dtype), inward(highs, lows, x.dtype)])
            low, high = both.to(x.device) if self.shape else both.tolist()
            self._rounded[key] = low, high
        return self._rounded[key]


class NonNegative(Box):
    """xᵢ ≥ 0 for every entry."""

    def __init__(self) -> None:
        super().__init__(0, math.inf)

    def __repr__(self) -> str:
        return "NonNegative()"


def _as_tensor(bound: Bound) -> Tensor:
    return torch.as_tensor(bound, dtype=torch.float64, device="cpu").detach()
