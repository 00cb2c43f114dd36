"""Ways to merge components into one value."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.norms.layout import in_memory_order
from torch_normnets.norms.reductions import largest

PoolingKind = Literal["sum", "mean", "max", "weighted", "maxmean"]


class Pooling(nn.Module):
    """Merge components `[..., C]` into `[...]`.

    `"weighted"` learns Σ |wᵢ| hᵢ, and `"maxmean"` learns α max + (1 − α) mean with α in [0, 1].
    Every kind is convex, non-decreasing and homogeneous, so it keeps the components' axioms.

    Example:
        >>> Pooling("max", 3)(torch.tensor([1.0, 4.0, 2.0]))
        tensor(4.)
    """

    def __init__(
        self,
        kind: PoolingKind,
        components: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.kind = arguments.one_of("pooling", kind, get_args(PoolingKind))
        self.components = components
        if kind == "weighted":
            self.weight = nn.Parameter(torch.empty(components, device=device, dtype=dtype))
        elif kind == "maxmean":
            # Not a scalar, which FSDP2 cannot shard.
            self.max_logit = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.kind == "weighted":
            nn.init.constant_(self.weight, 1 / self.components)
        elif self.kind == "maxmean":
            nn.init.constant_(self.max_logit, -2.0)  # a smooth start generalises better

    def forward(self, h: Tensor) -> Tensor:
        if h.shape[-1] == 1 and self.kind != "weighted":
            only = h.squeeze(-1)
            return self._mixed(only, only) if self.kind == "maxmean" else only
        h, dim = in_memory_order(h)
        if self.kind == "sum":
            return h.sum(dim)
        if self.kind == "max":
            return largest(h, dim)
        if self.kind == "weighted":
            return (h * self.weight.abs().to(h.dtype).view(-1, *[1] * (-1 - dim))).sum(dim)
        mean = h.sum(dim) / h.shape[dim]  # the gradient of `mean` divides every element
        return mean if self.kind == "mean" else self._mixed(mean, largest(h, dim))

    def extra_repr(self) -> str:
        return repr(self.kind)

    def _mixed(self, mean: Tensor, top: Tensor) -> Tensor:
        return mean.lerp(top, self.max_logit.sigmoid().squeeze().to(mean.dtype))
