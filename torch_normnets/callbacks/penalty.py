"""A fixed penalty on norms."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from torch_normnets import arguments
from torch_normnets.callbacks.base import summary
from torch_normnets.callbacks.weights import WeightCallback
from torch_normnets.constraints.groups import Groups
from torch_normnets.constraints.penalty import Penalty
from torch_normnets.constraints.selection import Params, Per, Selection
from torch_normnets.constraints.training import TrainedWeights


class NormPenalty(WeightCallback):
    """Trains as if `strength` × Σ ‖w‖ₚ^power were in the loss, with one term for each group.

    A penalty is a limit in disguise: where training settles, the weights also minimise the loss
    within the ball whose radius is their own norm. That norm is logged as `implied_radius`.

    Args:
        strength: The weight of the penalty.
        p: 1 or 2.
        power: Defaults to `p`, which gives weight decay or the lasso. `power=1` with `per="unit"`
            is the group lasso.
        params: See `Projection`, also for `per`, `dim` and `name`.
    """

    edits_gradients = True

    def __init__(
        self,
        strength: float,
        *,
        p: float = 2,
        power: float | None = None,
        params: Params = None,
        per: Per = "global",
        dim: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(Selection(type(self).__name__, params, per, dim), name)
        self.strength = arguments.non_negative("strength", strength)
        self.penalty = Penalty(p, p if power is None else power)
        self._groups: Groups | None = None

    def follow(self, weights: TrainedWeights, trainer: object) -> None:
        weights.refuse_sparse(self.selection.owner)

    def detach(self) -> None:
        super().detach()
        self._groups = None

    def edit_gradients(self, optimizer: Optimizer, weighting: Tensor | float) -> None:
        mine = self.weights.of(optimizer) if self.weights else []
        if mine and (groups := self._current_groups()):
            strength = torch.full((1,), self.strength, dtype=groups.dtype, device=groups.device)
            self.penalty.add_gradient(groups, weighting * strength, mine)

    @torch.no_grad()
    def loss_term(self) -> Tensor | float:
        groups = self._current_groups()
        return self.strength * self.penalty.value(groups).sum() if groups else 0.0

    def curves(self) -> dict[str, Tensor]:
        groups = self._current_groups()
        if groups is None:
            return {}
        radii = summary("implied_radius", groups.by_name(groups.norms(self.penalty.p)))
        return {**radii, "penalty": torch.as_tensor(self.loss_term())}

    def _current_groups(self) -> Groups | None:
        trained = self.weights.trained if self.weights else []
        if not (self._groups and self._groups.is_current(trained)):
            self._groups = Groups(trained, self.selection.per) if trained else None
        return self._groups
