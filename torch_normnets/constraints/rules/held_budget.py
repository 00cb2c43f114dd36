"""A budget that holds at every step: it reads its multipliers from the gradient, and reprojects."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from torch_normnets.constraints.multipliers import boundary
from torch_normnets.constraints.rules.base import Clock, Step
from torch_normnets.constraints.rules.budget import Budget
from torch_normnets.constraints.rules.orthant import Orthant
from torch_normnets.constraints.rules.penalty import gradients_to_edit
from torch_normnets.constraints.weights.groups import Groups, Tensors
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.weight import Weight

_ROUNDING = 4e-6
_UNKNOWN_RAMP, _LONGEST_RAMP = 20, 1000


class HeldBudget(Budget):
    """See `multipliers.boundary`. It acts through ‖w‖ₚ^p, and reports α in terms of Ω."""

    order = 1  # after the penalties, whose gradients it must read
    holds_limit = True
    state: boundary.State

    def __init__(self, selection: Selection, p: float, power: float, max_value: float) -> None:
        super().__init__(selection, p, power, max_value)
        self.orthant = Orthant() if p == 1 else None
        self.only_shrinks = not selection.center
        self._rounding: Tensor | float = 0.0
        """What rounding beside a center can add to each group's norm."""
        self._held_at = self.radius
        self._inside_by = 0
        """The step by which groups that started outside are in, or 0 if all are."""
        self._clock = Clock()
        self._proposal: tuple[boundary.State, Tensor] | None = None
        self._decays: tuple[object, list[Tensor | None]] = (None, [])

    def init(self, value: Tensor) -> boundary.State:
        return boundary.init(value)

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        super().begin(model, optimizers, clock)
        self._clock = clock

    def finish(self) -> None:
        if self._inside_by > 0:
            warnings.warn(
                f"The fit ended while {self.owner} was still bringing the weights in, so they were "
                f"scaled the rest of the way at once, by up to {self.state.ceiling.max():.3g}. "
                "Train for longer, or give the Trainer a length nearer to that of the run.",
                stacklevel=2,
            )
            self._inside_by, self.state = 0, self.state._replace(ceiling=self.state.ceiling**0)

    def end(self) -> None:
        super().end()
        self.discard()
        self._decays = (None, [])
        if self.orthant:
            self.orthant.end()

    def regrouped(self, groups: Groups) -> None:
        """A group that is outside gets a ceiling where it is."""
        if (centers := groups.center_norms(self.p)) is not None:
            self._rounding = torch.finfo(self.dtype).eps * groups.relative(centers, self.p)
        ratios, ceiling = self.norms / self.radius, self.state.ceiling
        is_outside = ratios > ceiling * (1 + _ROUNDING) + self._rounding / self.radius
        self.state = self.state._replace(ceiling=ratios.where(is_outside, ceiling))
        if not ratios.is_meta and (self.state.ceiling > 1).any():
            self._inside_by = self._inside_by or -1  # set at the next step, when the clock is

    def is_met(self) -> Tensor:
        return self.norms <= self.radius * (1 + _ROUNDING) + self._rounding

    def is_adapting(self) -> bool:
        return bool(self.state.held.any())

    def edit_gradients(self, step: Step) -> None:
        if not (mine := self.weights.of(step.optimizer)) or (groups := self.groups()) is None:
            return
        if self.radius > self._held_at:  # the groups are no longer on the boundary
            self.state = self.state._replace(held=torch.zeros_like(self.state.held))
        self._held_at, state = self.radius, self.state
        if self.orthant:
            self.orthant.observe(groups, mine, step.weighting)
        if state.held.is_cpu and not (state.held.any() or state.value.any()):
            return
        directions: Sequence[Tensor] = groups.offsets()
        if step.evaluations <= 1:  # a line search needs one objective throughout
            reading = self._read(groups, mine, directions, step)
            finite = reading.nan_to_num(0, 0, 0)
            self._proposal = boundary.update(state, finite), finite == reading
        slopes = groups.relative(self._slopes().to(groups.dtype), self.p, self.p)
        if self.orthant:
            directions = self.orthant.subgradient(groups, slopes)
        groups.add_(gradients_to_edit(groups, mine, slopes), directions, step.weighting * slopes)

    def loss_term(self) -> Tensor | float:
        if self._proposal is None or (groups := self.groups()) is None:
            return 0.0
        return (self._slopes() * self.measure(groups) ** self.p).sum() / self.p

    def after_step(self, step: Step) -> None:
        if not self.weights.of(step.optimizer) or (groups := self.groups()) is None:
            return
        if self._proposal:
            self.commit(*self._proposal, groups, step)
        if self.orthant:
            self.orthant.after_step(groups, step.took_effect)
        self.discard()
        norms, (value, held, ceiling) = self.measure(groups), self.state
        if self._inside_by:
            ceiling = ceiling.fmin(norms / self.radius).clamp(min=1) ** self._share_still_out()
        self.state = boundary.State(value, held, ceiling)
        # A held group stays held, unless it is so far inside that someone else has moved it.
        is_held = norms > torch.rsub(held, 1, alpha=0.5) * self._largest()
        self.state = boundary.State(value, is_held.to(value.dtype), ceiling)
        self._scale(groups, norms, is_held)

    def discard(self) -> None:
        self._proposal = None
        if self.orthant:
            self.orthant.discard()

    def holds(self) -> bool:
        if (groups := self.groups()) is None:
            return True
        largest = self._largest() * (1 + _ROUNDING) + self._rounding
        return not (self.measure(groups) > largest).any()

    def enforce(self) -> None:
        if groups := self.groups():
            norms = self.measure(groups)
            self._scale(groups, norms, norms > self._largest())

    def after_others(self) -> None:
        """Another budget may have scaled a group up. One that a limit pushed in is not held."""
        if groups := self.groups():
            self.enforce()
            least = self._largest() * (1 - _ROUNDING - 2 * groups.margin) - self._rounding
            self.state = self.state._replace(held=self.state.held * (self.norms >= least))

    def state_dict(self) -> dict[str, Any]:
        extra = {"inside_by": self._inside_by, "held_at": self._held_at}
        means = {"gradient_means": self.orthant.state_dict()} if self.orthant else {}
        return super().state_dict() | extra | means

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._inside_by, self._held_at = (
            state.get("inside_by", 0),
            state.get("held_at", self.radius),
        )
        if self.orthant:
            self.orthant.load_state_dict(state.get("gradient_means", {}))

    def _scale(self, groups: Groups, norms: Tensor, chosen: Tensor) -> None:
        factors = torch.div(self._largest() * (1 - groups.margin), norms).to(norms.dtype)
        factors.masked_fill_(~chosen, 1)
        groups.scale_(factors)
        self.norms = norms * factors

    def _share_still_out(self) -> float:
        """Of a ceiling's logarithm, after this step. It reaches 0 within a tenth of the run."""
        done, total = self._clock.done, self._clock.total
        latest = done + (min(total // 10, _LONGEST_RAMP) if total else _UNKNOWN_RAMP)
        end = latest if self._inside_by < 0 else min(self._inside_by, latest)
        self._inside_by = end if end > done + 1 else 0
        return 1 - 1 / max(1, end - done)

    def _largest(self) -> Tensor | float:
        return self.state.ceiling * self.radius if self._inside_by else self.radius

    def _slope_per_multiplier(self) -> Tensor | float:
        return self.power * self._largest() ** (self.power - self.p)

    def _slopes(self) -> Tensor:
        state = self._proposal[0] if self._proposal else self.state
        return state.value * self._slope_per_multiplier()

    def _read(
        self, groups: Groups, mine: list[Weight], directions: Sequence[Tensor], step: Step
    ) -> Tensor:
        """The α that cancels each group's outward pull."""
        grads, size = groups.gradients(mine), self._largest() ** self.p
        coupled, decoupled = self._weight_decays(groups, step.optimizer)
        pairs: dict[str, tuple[Tensors, Tensors]] = {"pull": (grads, directions)}
        if len(mine) < len(directions):  # another optimizer has the rest
            slopes = self.orthant.signs if self.orthant else directions
            pairs["size"] = (groups.only(mine, directions), slopes)
        is_plain = self.p == 2 and not self.selection.is_anchored  # then ⟨w, w⟩ is the size
        if not is_plain and (coupled is not None or decoupled is not None):
            pairs["decay"] = (groups.only(mine, groups.tensors()), directions)
        if decoupled is not None:
            pairs["gradient"] = (grads, grads)
        dots = dict(zip(pairs, groups.dots(*pairs.values()), strict=True))
        # Weight decay does part of the work. An adaptive step is about gradient / its own size.
        pull, decay = dots["pull"], dots.get("decay", size)
        if coupled is not None:
            pull = pull + coupled * (decay * step.weighting)
        if decoupled is not None:
            pull = pull.addcmul(decoupled * decay, (dots["gradient"] / groups.entries).sqrt())
        if "size" in dots:
            size = groups.relative(dots["size"], self.p, self.p).clamp(min=1e-30)
        return pull / (size * (-step.weighting * self._slope_per_multiplier()))

    def _weight_decays(self, groups: Groups, optimizer: Optimizer) -> list[Tensor | None]:
        """For each group, that in the gradient and that beside it; None for none."""
        decays = [float(group.get("weight_decay", 0)) for group in optimizer.param_groups]
        if self._decays[0] != (key := (groups, id(optimizer), decays)):
            kinds: list[dict[int, float]] = [{}, {}]
            for group, decay in zip(optimizer.param_groups, decays, strict=True):
                is_apart = isinstance(optimizer, AdamW) or group.get(
                    "decoupled_weight_decay", False
                )
                kinds[is_apart] |= dict.fromkeys(map(id, group["params"]), decay)
            pairs = [*zip((w.tensor for w in groups.weights), groups.sizes, strict=True)]
            totals = [[k.get(id(x), 0) * x.numel() / max(1, n) for x, n in pairs] for k in kinds]
            self._decays = (
                key,
                [groups.for_each(t) / groups.entries if any(t) else None for t in totals],
            )
        return self._decays[1]
