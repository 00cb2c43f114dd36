"""All Euclidean distances between two sets of points, as one matrix product in float64."""

import torch
from torch import Tensor

from torch_normnets.norms.reductions import root


def can_widen(x: Tensor) -> bool:
    """Whether float64 is at hand, and has twice the digits of `x`."""
    return x.dtype == torch.float32 and not x.is_mps


def for_expansion(points: Tensor, *, left: bool) -> Tensor:
    """Rows `[..., S]` as `[..., S + 2]`, so that left · right = ‖x‖² + ‖y‖² − 2x·y."""
    points = points.to(torch.float64, memory_format=torch.contiguous_format)
    squares = (points * points).sum(-1, keepdim=True)
    ones = torch.ones_like(squares)
    return torch.cat([-2 * points, squares, ones] if left else [points, ones, squares], -1)


def expanded_lengths(left: Tensor, right: Tensor) -> Tensor:
    """All lengths `[..., N, M]` between two results of `for_expansion`.

    The expansion cancels half of the digits, so the result is float32.
    """
    return root((left @ right.mT).float())
