"""Upper limits on a norm."""

import math

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.sets.box import Box
from torch_normnets.constraints.sets.simplex import Simplex
from torch_normnets.constraints.weights.precision import margin, norms


class Ball(ConstraintSet):
    """‖x‖ₚ ≤ radius, for p = 1, 2 or inf. Points inside are returned bit for bit.

    Example:
        >>> Ball(1.0).project(torch.tensor([[3.0, 4.0], [0.1, 0.2]]))
        tensor([[0.6000, 0.8000],
                [0.1000, 0.2000]])
    """

    is_convex_or_smooth = keeps_zeros = True

    def __init__(self, radius: float, p: float = 2) -> None:
        self.radius = arguments.positive("radius", radius)
        self.p = arguments.one_of("p", p, (1, 2, math.inf))

    @property
    def relative_norm(self) -> float:  # type: ignore[override]
        return self.p

    def project(self, x: Tensor) -> Tensor:
        if self.p == math.inf:
            return Box(-self.radius, self.radius).project(x)
        lengths = norms(self._checked(x), self.p, (x.ndim - 1,))
        if self.p == 2:
            return (x * self.factors(lengths, margin(x))).to(x.dtype)
        on_boundary = Simplex(self.radius * (1 - margin(x))).project(x.abs()).copysign(x)
        return torch.where(lengths > self.radius, on_boundary, x)

    def factors(self, lengths: Tensor, margin: float) -> Tensor:
        """For p = 2, what vectors of these lengths are multiplied by: exactly 1 inside."""
        # `radius / lengths` would multiply by a reciprocal, which can fall short of 1.
        factors = torch.div(self.radius, lengths.clamp(min=self.radius))
        return factors.where(factors == 1, factors * (1 - margin)) if margin else factors

    def aims(self, margin: float) -> tuple[float, float]:
        """The same as `Shell.aims`."""
        return 0.0, self.radius * (1 - margin)
