"""Sets of matrices, by their singular values or eigenvalues."""

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.weights.precision import at_least_single, is_half, margin, widest

_MOST_ITERATIONS = 8
"""Of Newton and Schulz. More would cost as much as an SVD."""


class SpectralBall(ConstraintSet):
    """Matrices whose largest singular value is at most `radius`. Those inside are kept bit for bit.

    Example:
        >>> SpectralBall(2.0).project(torch.tensor([[3.0, 0.0], [0.0, 1.0]])).diagonal()
        tensor([2., 1.])
    """

    axes = 2
    is_convex_or_smooth = True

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
    is_convex_or_smooth = True

    def project(self, x: Tensor) -> Tensor:
        if (nearest := _polished(self._checked(x))) is None:
            left, _, right = _svd(x)
            nearest = left @ right
        return nearest.to(x.dtype)

    def tangent(self, x: Tensor, gradient: Tensor) -> Tensor:
        return _along_orthogonal(x, gradient)


class Rotation(ConstraintSet):
    """Orthogonal square matrices of determinant +1.

    The nearest to UΣVᵀ is UVᵀ, with the weakest direction reversed if that is a reflection.

    Example:
        >>> Rotation().project(torch.tensor([[3.0, 0.0], [0.0, -0.5]])).diagonal()
        tensor([1., 1.])
    """

    axes, is_square = 2, True
    is_convex_or_smooth = True

    def project(self, x: Tensor) -> Tensor:
        nearest = _polished(self._checked(x))
        if nearest is not None and (torch.linalg.slogdet(nearest).sign > 0).all():
            return nearest.to(x.dtype)
        left, _, right = _svd(x)
        nearest = left @ right
        flips = 1 - torch.linalg.slogdet(nearest).sign[..., None, None]
        return (nearest - flips * left[..., -1:] * right[..., -1:, :]).to(x.dtype)

    def tangent(self, x: Tensor, gradient: Tensor) -> Tensor:
        return _along_orthogonal(x, gradient)


class LowRank(ConstraintSet):
    """Matrices of at most this rank. The nearest keeps the largest singular values.

    Example:
        >>> LowRank(1).project(torch.tensor([[3.0, 0.0], [0.0, 1.0]])).diagonal()
        tensor([3., 0.])
    """

    axes, relative_norm = 2, None
    is_convex_or_smooth = True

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
    is_convex_or_smooth = True

    def project(self, x: Tensor) -> Tensor:
        exact = _exact(self._checked(x))
        symmetric = (exact + exact.mT) / 2
        values, vectors = torch.linalg.eigh(symmetric)
        clipped = (vectors * values.relu().unsqueeze(-2)) @ vectors.mT
        is_inside = values[..., :1, None] >= 0
        return symmetric.where(is_inside, (clipped + clipped.mT) / 2).to(x.dtype)


def _along_orthogonal(x: Tensor, gradient: Tensor) -> Tensor:
    """g − x sym(xᵀg), for orthonormal columns."""
    if x.shape[-2] < x.shape[-1]:
        return _along_orthogonal(x.mT, gradient.mT).mT
    overlap = x.mT @ gradient
    return gradient - x @ ((overlap + overlap.mT) / 2)


def _polished(x: Tensor) -> Tensor | None:
    """UVᵀ by Newton and Schulz's iteration, or None if `x` is too far from orthogonal for that.

    With E = xᵀx − I, the step x ← x − xE / 2 leaves an error of about ¾E².
    """
    if x.shape[-2] < x.shape[-1]:
        nearest = _polished(x.mT)
        return None if nearest is None else nearest.mT
    if x.is_meta or not x.numel():
        return None
    rounding = torch.finfo(at_least_single(x).dtype).eps * x.shape[-1] ** 0.5
    x = _exact(x)
    for _ in range(_MOST_ITERATIONS):
        excess = x.mT @ x
        excess.diagonal(0, -2, -1).sub_(1)
        error = torch.linalg.matrix_norm(excess).max().item()  # no eigenvalue is larger
        if not error < 2:  # a singular value above √3 would change its sign
            return None
        x = x - x @ (excess / 2)
        if error**2 < rounding:
            return x
    return None


def _svd(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if x.shape[-2] < x.shape[-1]:  # LAPACK takes twice as long for a wide matrix
        left, values, right = _svd(x.mT)
        return right.mT, values, left.mT
    return torch.linalg.svd(_exact(x), full_matrices=False)


def _exact(x: Tensor) -> Tensor:
    """A GPU's own float32 decomposition is off by 1e-4, and so are products of it under TF32."""
    is_exact = x.is_cpu and not is_half(x) and torch.get_float32_matmul_precision() == "highest"
    return x if is_exact else x.to(widest(x.device))
