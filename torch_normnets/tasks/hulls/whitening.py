"""A change of coordinates that makes a fit independent of the units of its inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

_TOLERATED = 2.0
"""Scales within this factor of the typical one are left alone, as small samples vary that much."""

MAX_ROTATED_FEATURES = 1024
"""Beyond this, features are only scaled: a rotation takes memory for their number squared."""


@dataclass(frozen=True)
class Basis:
    """An invertible matrix. One of a single axis stands for a diagonal matrix."""

    matrix: Tensor

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        return rows * self.matrix if self.matrix.ndim == 1 else rows @ self.matrix

    def inverse(self) -> "Basis":
        return Basis(1 / self.matrix if self.matrix.ndim == 1 else self.matrix.inverse())

    def transposed(self) -> "Basis":
        return Basis(self.matrix.t())

    def scaled(self, gain: float) -> "Basis":
        return Basis(gain * self.matrix)

    def to(self, like: Tensor) -> "Basis":
        return Basis(self.matrix.to(like))

    def least_stretch(self) -> float:
        is_diagonal = self.matrix.ndim == 1
        return (self.matrix if is_diagonal else torch.linalg.svdvals(self.matrix)).min().item()


def whitening(x: Tensor) -> Basis:
    """A matrix A such that the rows of x A have length about 1 and no dominant direction."""
    scales = _excess(x.square().mean(0).sqrt())
    matrix = 1 / scales if x.shape[1] > MAX_ROTATED_FEATURES else _rotation(x, scales)
    return Basis(matrix / (x @ Basis(matrix)).square().sum(1).mean().sqrt())


def _rotation(x: Tensor, scales: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh((x / scales).T @ (x / scales))
    spreads = variances.where(variances > 1e-10 * variances.max(), 0).sqrt()
    return (axes / _excess(spreads)) @ axes.T / scales[:, None]


def _excess(scales: Tensor) -> Tensor:
    """How far each scale is beyond the tolerated range. Zeros, never seen to vary, give 1."""
    relative = (scales / scales[scales > 0].log().mean().exp()).where(scales > 0, 1)
    return relative / relative.clamp(1 / _TOLERATED, _TOLERATED)
