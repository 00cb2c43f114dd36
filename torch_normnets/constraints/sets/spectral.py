"""Sets of matrices, by their singular values or eigenvalues. Each costs one decomposition."""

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
        if self._contains(self._checked(x)):
            return x.clone()
        left, values, right = _svd(x)
        # The rounding errors of a matrix can add up to more than those of a vector.
        clipped = values.clamp(max=self.radius * (1 - 2 * margin(x)))
        outside = values[..., :1, None] > self.radius
        return torch.where(outside, ((left * clipped.unsqueeze(-2)) @ right).to(x.dtype), x)

    def _contains(self, x: Tensor) -> bool:
        """Just then has radius² I − xᵀx a Cholesky factor, which costs far less than an SVD."""
        x = _exact(x.detach() if x.shape[-2] >= x.shape[-1] else x.detach().mT)
        gap = (x.mT @ x).div_(-self.radius).div_(self.radius)
        gap.diagonal(0, -2, -1).add_(1)
        return not x.is_meta and not torch.linalg.cholesky_ex(gap.mT).info.any()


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


class Rotation(ConstraintSet):
    """Orthogonal square matrices of determinant +1.

    The nearest to UΣVᵀ is UVᵀ, with the weakest direction reversed if that is a reflection.

    Example:
        >>> Rotation().project(torch.tensor([[3.0, 0.0], [0.0, -0.5]])).diagonal()
        tensor([1., 1.])
    """

    axes, is_square = 2, True

    def project(self, x: Tensor) -> Tensor:
        left, _, right = _svd(self._checked(x))
        nearest = left @ right
        flips = 1 - torch.linalg.slogdet(nearest).sign[..., None, None]
        return (nearest - flips * left[..., -1:] * right[..., -1:, :]).to(x.dtype)


class LowRank(ConstraintSet):
    """Matrices of at most this rank. The nearest keeps the largest singular values.

    Example:
        >>> LowRank(1).project(torch.tensor([[3.0, 0.0], [0.0, 1.0]])).diagonal()
        tensor([3., 0.])
    """

    axes, relative_norm = 2, None

    def __init__(self, rank: int) -> None:
        self.rank = arguments.count("rank", rank)

    def project(self, x: Tensor) -> Tensor:
        if min(self._checked(x).shape[-2:]) <= self.rank:
            return x.clone()
        left, values, right = _svd(x)
        kept = slice(self.rank)
        return ((left * values.unsqueeze(-2))[..., kept] @ right[..., kept, :]).to(x.dtype)


class PositiveSemidefinite(ConstraintSet):
    """Symmetric matrices with no negative eigenvalue.

    The nearest is the symmetric part, with its negative eigenvalues set to zero (Higham, 1988).

    Example:
        >>> PositiveSemidefinite().project(torch.tensor([[3.0, 0.0], [0.0, -1.0]])).diagonal()
        tensor([3., 0.])
    """

    axes, is_square, relative_norm = 2, True, None

    def project(self, x: Tensor) -> Tensor:
        exact = _exact(self._checked(x))
        symmetric = (exact + exact.mT) / 2
        values, vectors = torch.linalg.eigh(symmetric)
        clipped = (vectors * values.relu().unsqueeze(-2)) @ vectors.mT
        is_inside = values[..., :1, None] >= 0
        return symmetric.where(is_inside, (clipped + clipped.mT) / 2).to(x.dtype)


def _svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if x.shape[-2] < x.shape[-1]:  # LAPACK takes twice as long for a wide matrix
        left, values, right = _svd(x.mT)
        return right.mT, values, left.mT
    return torch.linalg.svd(_exact(x), full_matrices=False)


def _exact(x: Tensor) -> Tensor:
    """A GPU's own float32 decomposition is off by 1e-4, and so are products of it under TF32."""
    is_exact = x.is_cpu and not is_half(x) and torch.get_float32_matmul_precision() == "highest"
    return x if is_exact else x.to(widest(x.device))
