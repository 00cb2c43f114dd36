"""A budget that holds at every step: the gradient mapping and the projection, on a ball."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_normnets.constraints.mapping import GradientMapping
from torch_normnets.constraints.rules.base import Clock, Step
from torch_normnets.constraints.rules.budget import Budget
from torch_normnets.constraints.sets import Ball
from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.points import Points
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.weight import Weight

_ROUNDING = 4e-6
_UNKNOWN_RAMP, _LONGEST_RAMP = 20, 1000
_SMOOTHING = 0.1
"""The weight of one step's reading in the multiplier, as a batch's is noisy."""
_RELEASED = 0.9
"""Below this share of its radius, no probe of a group reaches the boundary."""
_UNSCHEDULED = -1


class State(NamedTuple):
    value: Tensor
    """α, for each group. It is read from the gradient mapping, and is not added to the gradient."""


class HeldBudget(Budget):
    """Each group has a radius of its own, which is larger while it is being brought in."""

    order = 1  # after the penalties, whose gradients it must see
    holds_limit = True
    state: State

    def __init__(self, selection: Selection, p: float, power: float, max_value: float) -> None:
        super().__init__(selection, p, power, max_value)
        self.only_shrinks = not selection.center
        self._unit_ball, self._mapping = Ball(1.0, p), GradientMapping(selection.per)
        self._rounding: Tensor | float = 0.0
        """What rounding beside a center can add to each group's norm."""
        self._inside_by = 0
        """The step by which groups that started outside are in, or 0 if all are."""
        self._joined: set[str] = set()
        """The weights that have had their gentle entry."""
        self._clock = Clock()
        self._pulls: Tensor | float = 0.0

    def init(self, value: Tensor) -> State:
        return State(value)

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        super().begin(model, optimizers, clock)
        self._clock, self._joined = clock, set()

    def start(self) -> None:
        super().start()
        if groups := self.groups():
            self.norms, self._joined = self.measure(groups), set()
            self.regrouped(groups)

    def finish(self) -> None:
        if self._inside_by > 0 and not self.holds():
            warnings.warn(
                f"The fit ended while {self.owner} was still bringing the weights in, so they were "
                f"moved the rest of the way at once, from {self.norms.max() / self.radius:.3g} "
                "times the limit. Train for longer, or give the Trainer a length nearer to that of "
                "the run.",
                stacklevel=2,
            )
        self._inside_by = 0

    def end(self) -> None:
        super().end()
        self._mapping = GradientMapping(self.selection.per)

    def members(self) -> list[Weight]:
        """A frozen weight cannot be moved, so it leaves the budget."""
        return self.weights.trained

    def regrouped(self, groups: Groups) -> None:
        if (centers := groups.center_norms(self.p)) is not None:
            self._rounding = torch.finfo(self.dtype).eps * groups.relative(centers, self.p)
        # One that is frozen and thawed by turns gets no more, or the budget might never hold.
        may_enter = not (self._inside_by or self._joined.issuperset(self.layout))
        self._joined.update(self.layout)
        if may_enter and not self.norms.is_meta and (self.norms > self._largest_inside()).any():
            self._inside_by = _UNSCHEDULED  # until the next step, when the clock has been set

    def is_entering(self) -> bool:
        return self.groups() is not None and self._inside_by != 0

    def is_met(self) -> Tensor:
        return self.norms <= self._largest_inside()

    def edit_gradients(self, step: Step) -> None:
        if not (mine := self.weights.of(step.optimizer)) or (groups := self.groups()) is None:
            return
        if self._inside_by:  # validation may have been shown other weights since the last step
            self.norms = self.measure(groups)
        # It acts from the step at which a group touches the boundary, until its multiplier is zero.
        touching = self.radius * (1 - _ROUNDING - 3 * groups.margin) - self._rounding
        is_active = (self.norms >= touching) | (self.state.value > 0)
        if is_active.is_cpu and not is_active.any():
            return
        radii = groups.relative(self._radii().where(is_active, torch.inf), self.p, power=-1)
        if self.p == 2 and not step.searches:
            low, high = torch.zeros_like(radii), radii * (1 - groups.margin)
            pulls = self._mapping.map_lengths(groups, mine, low, high, step)
        else:
            pulls = self._map_points(groups, mine, radii, step)
        self._pulls = pulls / step.weighting

    def loss_term(self) -> Tensor | float:
        return self._mapping.loss_term()

    def is_adapting(self) -> bool:
        return self._mapping.has_acted()

    def after_step(self, step: Step) -> None:
        if not self.weights.of(step.optimizer) or (groups := self.groups()) is None:
            return
        radii = self._radii()
        reading = self._pulls / self._pull_per_multiplier(radii)
        if self._inside_by:
            radii = self.radius * (radii / self.radius) ** self._advance_entry()
        self._project(groups, radii)
        value = self.state.value.lerp(reading.to(self.state.value), _SMOOTHING)
        value = value.masked_fill(self.norms < _RELEASED * radii, 0)
        self.commit(State(value), value + self.norms < torch.inf, groups, step)

    def forget_step(self) -> None:
        self._pulls = 0.0
        self._mapping.forget_step()

    def holds(self) -> bool:
        groups = self.groups()
        return groups is None or not (self.measure(groups) > self._largest_inside()).any()

    def enforce(self) -> None:
        if groups := self.groups():
            self._project(groups, torch.full_like(self.norms, self.radius))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"inside_by": self._inside_by}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._inside_by, self._joined = state.get("inside_by", 0), set()

    def _map_points(self, groups: Groups, mine: list[Weight], radii: Tensor, step: Step) -> Tensor:
        """Each group's pull, for these absolute radii."""
        # A noisy probe is often inside, so the running multiplier also holds an L1 ball's zeros.
        mean_pulls = self.state.value * self._pull_per_multiplier(self._radii()) * step.weighting
        slopes = groups.by_name((mean_pulls / radii).to(radii))
        pulls = torch.zeros_like(radii)
        own_radii, own_pulls = groups.by_name(radii), groups.by_name(pulls)
        for points, gradients in self._mapping.paired(groups.weights, mine, self._unit_ball, step):
            project = partial(points.nearest, self._unit_ball, scales=points.own(own_radii))
            least = points.own(slopes) if self.p == 1 else None
            pull = self._mapping.map_points(points, gradients, project, step, least)
            points.own(own_pulls).copy_(pull)
        return pulls

    def _pull_per_multiplier(self, radii: Tensor) -> Tensor:
        """What is taken out of the gradient is α∇Ω, and ⟨∇Ω, w⟩ = power × Ω."""
        return self.power * radii**self.power

    def _largest_inside(self) -> Tensor | float:
        """The largest norm that counts as within the limit, for rounding."""
        return self.radius * (1 + _ROUNDING) + self._rounding

    def _radii(self) -> Tensor:
        """Of each group before the step, in the units of the limit."""
        radii = torch.full_like(self.norms, self.radius)
        return radii.fmax(self.norms) if self._inside_by else radii

    def _advance_entry(self) -> float:
        """Returns the share of each log(norm / limit) to keep: 0 within a tenth of the run."""
        done, total = self._clock.done, self._clock.total
        latest = done + (min(total // 10, _LONGEST_RAMP) if total else _UNKNOWN_RAMP)
        end = latest if self._inside_by == _UNSCHEDULED else min(self._inside_by, latest)
        self._inside_by = end if end > done + 1 else 0
        return 1 - 1 / max(1, end - done)

    def _project(self, groups: Groups, radii: Tensor) -> None:
        """Put each group within its radius, and note its norm."""
        norms = self.measure(groups)
        if self.p == 2:
            factors = self._unit_ball.factors(norms / radii, groups.margin)
            groups.scale_(factors)
            self.norms = norms * factors
            return
        own_radii = groups.by_name(groups.relative(radii, self.p, power=-1))
        is_outside = groups.by_name(norms > radii)
        for points in Points.of(groups.weights, self._unit_ball, groups.per):
            if self._mapping.has_mapped(points) or not norms.is_cpu or points.own(is_outside).any():
                x = points.read()
                zeros = self._mapping.zeros(points, x)
                points.write(points.nearest(self._unit_ball, x, points.own(own_radii), zeros))
        self.norms = self.measure(groups)
