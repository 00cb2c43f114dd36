"""A change of coordinates that makes a fit independent of the units of its inputs."""

import torch
from torch import Tensor

_TOLERATED = 2.0
"""Scales within this factor of the typical one are left alone, as small samples vary that much."""


def whitening(x: Tensor) -> Tensor:
    """A matrix A such that the rows of x A have length about 1 and no dominant direction."""
    scales = _excess(x.square().mean(0).sqrt())
    variances, axes = torch.linalg.eigh((x / scales).T @ (x / scales))
    spreads = variances.where(variances > 1e-10 * variances.max(), 0).sqrt()
    matrix = (axes / _excess(spreads)) @ axes.T / scales[:, None]
    return matrix / (x @ matrix).square().sum(1).mean().sqrt()


def _excess(scales: Tensor) -> Tensor:
    """How far each scale is beyond the tolerated range. Zeros, never seen to vary, give 1."""
    relative = (scales / scales[scales > 0].log().mean().exp()).where(scales > 0, 1)
    return relative / relative.clamp(1 / _TOLERATED, _TOLERATED)
