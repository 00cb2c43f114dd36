"""Non-negative vectors with a fixed sum."""

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.precision import widest
from torch_normnets.constraints.sets.base import ConstraintSet


class Simplex(ConstraintSet):
    """xᵢ ≥ 0 and Σ xᵢ = total.

    The nearest point is relu(x − θ), where θ is the largest over k of (the sum of the k largest
    entries − total) / k.

    Example:
        >>> Simplex().project(torch.tensor([1.0, 0.5, -1.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """

    def __init__(self, total: float = 1.0) -> None:
        self.total = arguments.positive("total", total)

    def project(self, x: Tensor) -> Tensor:
        # One θ serves every entry, so its rounding error would add up in the sum.
        wide = self._checked(x).to(widest(x.device))
        shifted = wide - wide.amax(-1, keepdim=True)
        sums = shifted.sort(descending=True).values.cumsum(-1)
        counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
        threshold = ((sums - self.total) / counts).amax(-1, keepdim=True)
        return (shifted - threshold).relu().to(x.dtype)
