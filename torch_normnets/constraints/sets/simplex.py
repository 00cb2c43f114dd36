"""Non-negative vectors with a fixed sum."""

import numpy as np
import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.weights.precision import widest


class Simplex(ConstraintSet):
    """xᵢ ≥ 0 and Σ xᵢ = total.

    The nearest point is relu(x − θ), where θ is the largest over k of (the sum of the k largest
    entries − total) / k.

    Example:
        >>> Simplex().project(torch.tensor([1.0, 0.5, -1.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """

    is_convex_or_smooth = True
    relative_norm = 1

    def __init__(self, total: float = 1.0) -> None:
        self.total = arguments.positive("total", total)

    def project(self, x: Tensor) -> Tensor:
        # One θ serves every entry, so its rounding error would add up in the sum.
        wide, narrow = widest(x.device), torch.promote_types(self._checked(x).dtype, torch.float32)
        negated = _ascending(-x.to(narrow)).to(wide)
        top = -negated[..., :1]
        counts = torch.arange(1, x.shape[-1] + 1, device=x.device, dtype=wide)
        depth = negated.add_(top).cumsum_(-1).add_(self.total).div_(counts).amin(-1, keepdim=True)
        threshold = (top - depth).to(narrow)
        remainder = (top - threshold - depth).to(narrow)
        return (x - threshold).sub_(remainder).relu_().to(x.dtype)

    def project_with_zeros(self, x: Tensor, zeros: Tensor) -> Tensor:
        # A sum that falls short would lift them too.
        return self.project(x.masked_fill(zeros, -torch.inf))


def _ascending(x: Tensor) -> Tensor:
    if x.is_cpu and not x.requires_grad:  # numpy's sort is vectorised
        return torch.from_numpy(np.sort(x.numpy()))
    return x.sort().values
