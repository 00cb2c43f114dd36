"""The term Σ α ‖w‖ₚ^power, added straight to the gradients."""

from collections.abc import Collection

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.groups import Groups
from torch_normnets.constraints.sharding import on_this_rank
from torch_normnets.constraints.weights import Weight


class Penalty:
    """Ω = ‖w‖ₚ^power for each group."""

    def __init__(self, p: float, power: float) -> None:
        self.p = arguments.one_of("p", p, (1, 2))
        self.power = arguments.finite("power", power)
        if power < 1:
            raise ValueError(
                f"power must be at least 1, or the slope at 0 is infinite; got {power}."
            )

    def value(self, groups: Groups) -> Tensor:
        return groups.norms(self.p) ** self.power

    def steepness(self, norms: Tensor | float, sizes: Tensor) -> Tensor:
        """‖∇Ω‖₂ for groups of these norms and these numbers of entries."""
        return self.power * norms ** (self.power - 1) * (sizes.sqrt() if self.p == 1 else sizes**0)

    @torch.no_grad()
    def add_gradient(self, groups: Groups, strengths: Tensor, to: Collection[Weight]) -> None:
        """Add ∇ Σ strength × Ω for the weights in `to`. The subgradient at zero is zero."""
        if strengths.is_cpu and not strengths.any():
            return
        slopes = self.power * strengths
        if self.power != self.p:
            norms = groups.norms(self.p)
            slopes = (slopes * norms ** (self.power - self.p)).masked_fill_(norms == 0, 0)
        wanted = set(to)
        for weight, slope in zip(groups.weights, groups.spread(slopes), strict=True):
            if weight not in wanted:
                continue
            parameter, direction = weight.tensor, weight.masked()
            if parameter.grad is None:
                # Even a gradient of zeros would move it, through momentum or weight decay.
                if not on_this_rank(slope).any():
                    continue
                parameter.grad = torch.zeros_like(parameter)
            parameter.grad.addcmul_(direction if self.p == 2 else direction.sign(), slope)
