"""Non-negative vectors with a fixed sum."""

import numpy as np
import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.precision import is_half, widest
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
        dtype = widest(x.device)
        ordered = _descending(self._checked(x)).to(dtype)
        top = ordered[..., :1]
        counts = torch.arange(1, x.shape[-1] + 1, device=x.device, dtype=dtype)
        threshold = (((ordered - top).cumsum(-1) - self.total) / counts).amax(-1, keepdim=True)
        return (x.to(dtype) - top).sub_(threshold).relu_().to(x.dtype)


def _descending(x: Tensor) -> Tensor:
    if (
        x.is_cpu and not (x.requires_grad and torch.is_grad_enabled()) and not is_half(x)
    ):  # numpy's sort is vectorised
        return -torch.from_numpy(np.sort(-x.detach().numpy()))
    return x.sort(descending=True).values
