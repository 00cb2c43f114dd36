"""Limits on the Euclidean length from both sides."""

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.weights.precision import margin, norms


class Shell(ConstraintSet):
    """min_radius ≤ ‖x‖₂ ≤ max_radius.

    Every direction is equally near to the zero vector; it gets the one with equal entries.

    Example:
        >>> Shell(1.0, 2.0).project(torch.tensor([[0.0, 0.5], [3.0, 4.0]]))
        tensor([[0.0000, 1.0000],
                [1.2000, 1.6000]])
    """

    is_convex_or_smooth = keeps_zeros = True

    def __init__(self, min_radius: float, max_radius: float) -> None:
        self.min_radius = arguments.non_negative("min_radius", min_radius)
        self.max_radius = arguments.positive("max_radius", max_radius)
        if min_radius > max_radius:
            raise ValueError(
                f"min_radius={min_radius} is above max_radius={max_radius}. Swap them."
            )

    def project(self, x: Tensor) -> Tensor:
        lengths = norms(self._checked(x), 2, (x.ndim - 1,))
        filling = self.filling(lengths, margin(x)) / max(1, x.shape[-1]) ** 0.5
        return (x * self.factors(lengths, margin(x))).add_(filling).to(x.dtype)

    def factors(self, lengths: Tensor, margin: float) -> Tensor:
        """What vectors of these lengths are multiplied by: exactly 1 inside."""
        factors = lengths.clamp(*self.aims(margin)) / lengths
        is_kept = (lengths == lengths.clamp(self.min_radius, self.max_radius)) | _vanished(lengths)
        return factors.masked_fill_(is_kept, 1)

    def filling(self, lengths: Tensor, margin: float) -> Tensor:
        """The length of the vector of equal entries that is then added: zero unless it vanished."""
        return _vanished(lengths).to(lengths.dtype) * self.aims(margin)[0]

    def aims(self, margin: float) -> tuple[float, float]:
        """The lengths that short and long vectors are given."""
        low, high = self.min_radius, self.max_radius
        margin = min(margin, (high - low) / (high + low))
        return low * (1 + margin), high * (1 - margin)


class Sphere(Shell):
    """‖x‖₂ = radius, to the rounding of the type of x."""

    def __init__(self, radius: float) -> None:
        super().__init__(arguments.positive("radius", radius), radius)

    @property
    def radius(self) -> float:
        return self.max_radius

    def __repr__(self) -> str:
        return f"Sphere(radius={self.radius})"


def _vanished(lengths: Tensor) -> Tensor:
    return lengths < 1e3 * torch.finfo(lengths.dtype).tiny ** 0.5
