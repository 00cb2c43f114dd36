"""Limits on singular values. Each projection costs one decomposition."""

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.weights.precision import is_half, margin, widest


class SpectralBall(ConstraintSet):
    """Matrices whose largest singular value is at most `radius`. Those inside are kept bit for bit.

    Example:
        >>> SpectralBall(2.0).project(torch.tensor([[3.0, 0.0], [0.0, 1.0]])).diagonal()
        tensor([2., 1.])
    """

    axes = 2

    def __init__(self, radius: float) -> None:
        self.radius = arguments.positive("radius", radius)

    def project(self, x: Tensor) -> Tensor:
        left, values, right = _svd(self._checked(x))
        # The rounding errors of a matrix can add up to more than those of a vector.
        clipped = values.clamp(max=self.radius * (1 - 2 * margin(x)))
        outside = values[..., :1, None] > self.radius
        return torch.where(outside, ((left * clipped.unsqueeze(-2)) @ right).to(x.dtype), x)


class Orthogonal(ConstraintSet):
    """Matrices with orthonormal rows or columns, whichever are fewer. The nearest to UΣVᵀ is UVᵀ.

    Example:
        >>> Orthogonal().project(torch.tensor([[3.0, 0.0], [0.0, -0.5]])).diagonal()
        tensor([ 1., -1.])
    """

    axes = 2

    def project(self, x: Tensor) -> Tensor:
        left, _, right = _svd(self._checked(x))
        return (left @ right).to(x.dtype)


def _svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if x.shape[-2] < x.shape[-1]:  # LAPACK takes twice as long for a wide matrix
        left, values, right = _svd(x.mT)
        return right.mT, values, left.mT
    # A GPU's own float32 decomposition is off by 1e-4, and so are products of it under TF32.
    is_exact = x.is_cpu and not is_half(x) and torch.get_float32_matmul_precision() == "highest"
    return torch.linalg.svd(x if is_exact else x.to(widest(x.device)), full_matrices=False)
