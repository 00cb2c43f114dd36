"""Holds norms within a budget, by a multiplier for each group."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import ASGD, LBFGS, SGD, Optimizer

from torch_normnets import arguments
from torch_normnets.constraints.controller import Evidence
from torch_normnets.constraints.groups import Groups
from torch_normnets.constraints.hooks import took_effect
from torch_normnets.constraints.multiplier import Multiplier, Rate, migrated
from torch_normnets.constraints.penalty import Penalty
from torch_normnets.constraints.selection import Per
from torch_normnets.constraints.training import TrainedWeights
from torch_normnets.constraints.weights import Weight

_LEAST_SPEED = 2e-3
"""The automatic rule can always shrink a group by this share in one step of plain descent."""


class Budget:
    """‖w‖ₚ^power ≤ max_value. Call `add_gradient` before each step and `update` after it."""

    def __init__(self, max_value: float, penalty: Penalty, per: Per, lr: Rate) -> None:
        self.max_value = arguments.positive("max_value", max_value)
        self.penalty, self.per = penalty, per
        self.radius = self.max_value ** (1 / penalty.power)
        self.multiplier = Multiplier([1 if per == "global" else 0], lr=lr)
        self.layout: dict[str, int] = {}
        """How many multipliers each weight has, in order. A weight that has joined stays."""
        self.dtype = torch.float32
        """The precision in which the multipliers act."""
        self.detach()

    def attach(self, weights: TrainedWeights) -> None:
        weights.refuse_sparse(weights.selection.owner)
        self.detach()
        self._weights: TrainedWeights | None = weights
        self.groups()

    def detach(self) -> None:
        """Drop every reference to the model."""
        self._weights = None
        self._trained: list[Weight] | None = None
        self._groups: Groups | None = None
        self._masks: dict[int, tuple[list[Weight], Tensor]] = {}
        self._pending: Optimizer | None = None
        self._loss_slopes: Tensor | None = None

    def groups(self) -> Groups | None:
        """The groups under the budget. A weight joins when it is first trained."""
        if self._weights is None:
            return None
        groups, trained = self._groups, self._weights.trained
        if trained is self._trained and groups and groups.is_current(groups.weights):
            return groups
        members = [w for w in self._weights.selected if w.name in self.layout or w in trained]
        if not members or any(torch.nn.parameter.is_lazy(weight.tensor) for weight in members):
            return None
        groups = Groups(members, self.per)
        self._align(members, groups)
        counts = zip(members, groups.sizes, strict=True)
        self._entries = groups.for_each([w.tensor.numel() / max(1, size) for w, size in counts])
        self._steepness = self.penalty.steepness(self.radius, self._entries)
        self._groups, self._trained, self._masks = groups, trained, {}
        self.dtype = torch.promote_types(members[0].tensor.dtype, torch.float32)
        return groups

    @torch.no_grad()
    def add_gradient(self, optimizer: Optimizer, weighting: Tensor | float) -> None:
        """`weighting` is what the loss was multiplied by, for accumulation or by a scaler."""
        mine = self._weights.of(optimizer) if self._weights else []
        groups = self.groups()
        if not mine or groups is None:
            return
        if self.multiplier.lr == "auto":
            wanted = set(mine)
            grads = [
                torch.zeros_like(w.tensor)
                if w.tensor.grad is None or w not in wanted
                else w.tensor.grad
                for w in groups.weights
            ]
            self._loss_slopes = groups.norms(2, grads) / weighting
        self.penalty.add_gradient(groups, weighting * self.multiplier.value.to(groups.dtype), mine)
        self._pending = optimizer

    @torch.no_grad()
    def term(self) -> Tensor | float:
        """The value whose gradient `add_gradient` adds."""
        groups = self.groups()
        if groups is None:
            return 0.0
        return (self.multiplier.value * (self.penalty.value(groups) - self.max_value)).sum()

    @torch.no_grad()
    def update(self, optimizer: Optimizer) -> None:
        """Move the multipliers by the norms that this step has led to."""
        groups = self._groups
        if self._pending is not optimizer or self._weights is None or groups is None:
            return
        self._pending = None
        where = self._stepped_groups(groups, self._weights.of(optimizer), optimizer)
        where = where & took_effect(optimizer)
        norms = groups.norms(self.penalty.p).to(self.multiplier.value.dtype)
        if self._loss_slopes is None:
            violation, balance = norms**self.penalty.power - self.max_value, None
        else:
            least = _least_gradient(optimizer) * self.radius
            floor = least / self._entries.sqrt() if self.penalty.p == 1 else least
            violation = norms - self.radius
            balance = ((self._loss_slopes + floor) / self._steepness).to(norms.dtype)
        self.multiplier.update(violation, Evidence(0.01 * self.radius, balance), where)
        self.multiplier.shield_curvature(optimizer)

    def cancel(self) -> None:
        """The step that `add_gradient` prepared was not taken."""
        self._pending = None

    def state_dict(self) -> dict[str, Any]:
        return {"layout": dict(self.layout), "multiplier": dict(self.multiplier.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = migrated(state["multiplier"])
        self.multiplier.state = {name: x.clone() for name, x in saved.items()}
        self.layout, self._trained = dict(state["layout"]), None

    def _align(self, members: Sequence[Weight], groups: Groups) -> None:
        """Keep each known weight's multipliers, and give fresh ones to the others."""
        layout = {weight.name: size for weight, size in zip(members, groups.sizes, strict=True)}
        strays = [name for name, size in self.layout.items() if layout.get(name) != size]
        if strays:
            raise ValueError(
                f"This NormBudget holds multipliers for {', '.join(strays[:4])}, which the model "
                "lacks or has in another size. Make a new NormBudget for each model."
            )
        self.multiplier.move_to(groups.device)
        if self.per != "global" and list(layout) != list(self.layout):
            state = self.multiplier.fresh_state([len(groups)], groups.device)
            for field, old in self.multiplier.state.items():
                slots = groups.by_name(state[field])
                for name, part in zip(self.layout, old.split([*self.layout.values()]), strict=True):
                    slots[name].copy_(part)
            self.multiplier.state = state
        self.layout = layout

    def _stepped_groups(self, groups: Groups, mine: list[Weight], optimizer: Optimizer) -> Tensor:
        cached = self._masks.get(id(optimizer))
        if cached is None or cached[0] is not mine:
            mask = groups.for_each([weight in mine for weight in groups.weights]) > 0
            cached = self._masks[id(optimizer)] = (mine, mask)
        return cached[1]


def _least_gradient(optimizer: Optimizer) -> float:
    """A gradient, relative to the weights, that moves them even if the loss is flat."""
    if not isinstance(optimizer, (SGD, ASGD, LBFGS)):
        return 1e-8  # adaptive optimizers move alike for any gradient above their epsilon
    rates = [
        max(float(group.get(key, 0)) for key in ("lr", "initial_lr", "max_lr"))
        / max(1 - group.get("momentum", 0), 1e-3)
        for group in optimizer.param_groups
    ]
    return _LEAST_SPEED / max(rates) if any(rates) else 0.0
