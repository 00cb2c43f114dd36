"""The term Σ strength × ‖w‖ₚ^power, added straight to the gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_normnets import arguments
from torch_normnets.constraints.rules.base import Clock, Step, WeightRule, summary
from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.weight import Weight


class NormTerm(WeightRule):
    """A rule that adds multiples of the gradient of Ω = ‖w‖ₚ^power, one for each group."""

    needs_steps = True

    def __init__(self, selection: Selection, p: float, power: float) -> None:
        super().__init__(selection)
        self.p = arguments.one_of("p", p, (1, 2))
        self.power = arguments.finite("power", power)
        if power < 1:
            raise ValueError(
                f"power must be at least 1, or the slope at 0 is infinite; got {power}."
            )

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        super().begin(model, optimizers, clock)
        self.weights.refuse_sparse(self.selection.owner)

    def groups(self) -> Groups | None:
        return self.weights.groups(self.weights.trained) if self.weights.trained else None

    def measure(self, groups: Groups) -> Tensor:
        """The norm of each group, in the units of the limit."""
        return groups.relative(groups.norms(self.p), self.p)

    def add_gradient(self, groups: Groups, to: Sequence[Weight], strengths: Tensor) -> None:
        """The subgradient at zero is zero."""
        if strengths.is_cpu and not strengths.any():
            return
        slopes = groups.relative(self.power * strengths, self.p, self.p)
        if self.power != self.p:
            norms = self.measure(groups)
            slopes = (slopes * norms ** (self.power - self.p)).masked_fill_(norms == 0, 0)
        directions = groups.offsets() if self.p == 2 else torch._foreach_sign(groups.offsets())
        groups.add_(_gradients_to_edit(groups, to, slopes), directions, slopes)


def _gradients_to_edit(groups: Groups, of: Sequence[Weight], slopes: Tensor) -> list[Tensor | None]:
    """A weight without a gradient gets one only under a slope. Even zeros would move it."""
    if unused := [weight for weight in of if weight.tensor.grad is None]:
        by_name = groups.by_name(slopes.expand(len(groups)))
        for weight in unused:
            if by_name.get(weight.name, slopes).any():
                weight.tensor.grad = torch.zeros_like(weight.tensor)
    return groups.gradients(of)


class Penalty(NormTerm):
    strength = 0.0

    def edit_gradients(self, step: Step) -> None:
        if (mine := self.weights.of(step.optimizer)) and (groups := self.groups()):
            strengths = torch.full_like(groups.entries, self.strength)
            self.add_gradient(groups, mine, step.weighting * strengths)

    def loss_term(self) -> Tensor | float:
        groups = self.groups()
        return self.strength * (self.measure(groups) ** self.power).sum() if groups else 0.0

    def curves(self) -> dict[str, Tensor]:
        if (groups := self.groups()) is None:
            return {}
        radii = self.measure(groups)
        penalty = self.strength * (radii**self.power).sum()
        return {**summary("implied_radius", groups.by_name(radii)), "penalty": penalty}
