"""Vectors with few entries that are not zero."""

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.sets.base import ConstraintSet


class Sparse(ConstraintSet):
    """At most `k` entries are not zero. The nearest point keeps the `k` of largest magnitude.

    Example:
        >>> Sparse(2).project(torch.tensor([0.5, -3.0, 1.0, 0.1]))
        tensor([ 0., -3.,  1.,  0.])
    """

    is_convex_or_smooth = False
    keeps_zeros = True
    relative_norm = None

    def __init__(self, k: int) -> None:
        self.k = arguments.count("k", k)

    def project(self, x: Tensor) -> Tensor:
        kept = self._checked(x).abs().topk(min(self.k, x.shape[-1]), sorted=False).indices
        return torch.zeros_like(x).scatter(-1, kept, x.gather(-1, kept))
