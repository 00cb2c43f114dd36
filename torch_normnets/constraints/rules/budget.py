"""A budget Ω ≤ max_value for each group, and the textbook rule for its multipliers."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from torch_normnets.constraints.multipliers import stored, textbook
from torch_normnets.constraints.multipliers.state import State, init, is_met
from torch_normnets.constraints.rules.base import Status, Step, shares, summary
from torch_normnets.constraints.rules.penalty import NormTerm
from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.precision import widened
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.weight import Weight


class Budget(NormTerm, ABC):
    """Keeps a named tuple of tensors, with `value` first, in line with the groups."""

    def __init__(self, selection: Selection, p: float, power: float, max_value: float) -> None:
        super().__init__(selection, p, power)
        self.max_value = max_value
        self.layout: dict[str, int] = {}
        """How many multipliers each weight has, in order."""
        self.state = self.init(torch.zeros(int(selection.per == "global"), dtype=torch.float64))
        self.norms = self.skipped = torch.zeros_like(self.state.value)
        """Of each group after the last step, and the count of its updates that were not finite."""
        self.dtype = torch.float32
        """The precision in which the multipliers act."""
        self._groups: Groups | None = None
        self._stepped: dict[tuple[Weight, ...], Tensor] = {}

    @abstractmethod
    def init(self, value: Tensor) -> Any:
        """The state for these first multipliers."""

    @abstractmethod
    def is_met(self) -> Tensor:
        """For each group."""

    @abstractmethod
    def members(self) -> list[Weight]:
        """The weights that count toward it now."""

    def regrouped(self, groups: Groups) -> None:
        """Weights have joined, or a state was loaded."""

    @property
    def radius(self) -> float:
        return self.max_value ** (1 / self.power)

    @property
    def violation(self) -> Tensor:
        return self.norms**self.power - self.max_value

    def end(self) -> None:
        super().end()
        self._groups, self._stepped = None, {}

    def groups(self) -> Groups | None:
        members = self.members()
        groups = self.weights.groups(members) if members else None
        if groups and groups is not self._groups:
            self._align(groups)
            self._groups, self._stepped = groups, {}
            self.regrouped(groups)
        return groups

    def commit(self, new: Any, is_finite: Tensor, groups: Groups, step: Step) -> None:
        """Take the new state for the groups that this step has moved."""
        mine = tuple(self.weights.of(step.optimizer))
        if mine not in self._stepped:
            self._stepped[mine] = groups.for_each([w in mine for w in groups.weights]) > 0
        asked = self._stepped[mine]
        asked = asked if step.took_effect is True else asked & step.took_effect
        self.skipped = self.skipped + (asked > is_finite)
        kept = torch.stack(new).where(asked & is_finite, torch.stack(self.state))
        self.state = type(new)(*kept)

    def curves(self) -> dict[str, Tensor]:
        if (groups := self.groups()) is None:
            return {}
        absolute = groups.norms(self.p)
        norms = groups.relative(absolute, self.p)
        return {
            **self.norm_curves(groups, absolute),
            **summary("multiplier", groups.by_name(self.state.value)),
            **summary("violation", groups.by_name(norms**self.power - self.max_value)),
            **shares("at_limit", groups.by_name(norms >= 0.99 * self.radius)),
            "skipped_updates": self.skipped.max(),
        }

    def statuses(self, label: str) -> list[Status]:
        if (groups := self.groups()) is None:
            return []
        self.norms = self.measure(groups)
        worst = self.norms.argmax()
        value, multiplier = self.norms[worst].item() ** self.power, self.state.value[worst].item()
        return [
            Status(label, f"<= {self.max_value:g}", value, multiplier, bool(self.is_met().all()))
        ]

    def state_dict(self) -> dict[str, Any]:
        saved = self.state._asdict() | {"norms": self.norms, "skipped": self.skipped}
        groups = {key: x.clone() for key, x in saved.items()}
        return {"layout": dict(self.layout), "groups": groups} | super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """What another rule saved gives the multipliers, and the rest starts anew."""
        super().load_state_dict(state)
        if "multiplier" in state:  # format 1
            old, skipped, _ = stored.restored(state["multiplier"])
            saved = old._asdict() | {"norms": torch.zeros_like(skipped), "skipped": skipped}
        else:
            saved = state["groups"]
        fresh = self.init(saved["value"].clone())
        self.state = fresh._replace(**{k: saved[k].clone() for k in fresh._fields if k in saved})
        self.norms, self.skipped = saved["norms"].clone(), saved["skipped"].clone()
        self.layout, self._groups = dict(state["layout"]), None

    def _align(self, groups: Groups) -> None:
        """Keep each known weight's multipliers, and give fresh ones to the others."""
        if strays := self.layout.keys() - {weight.name for weight in self.weights.selected}:
            raise _of_another_model(min(strays))
        table = widened(torch.stack([*self.state, self.skipped]), groups.device)
        if groups.per != "global":
            known = dict(zip(self.layout, table.T.split([*self.layout.values()]), strict=True))
            zero = table.new_zeros(len(groups))
            table = torch.stack([*self.init(zero), zero])
            for weight, slot in zip(groups.weights, groups.by_name(table.T).values(), strict=True):
                own = known.get(weight.name, slot)
                if groups.per == "tensor" and len(own) == weight.blocks:
                    own = own.repeat(weight.matrices, 1)  # formats 1 and 2 pool the experts
                if len(own) != len(slot):
                    raise _of_another_model(weight.name)
                slot.copy_(own)
        *fields, self.skipped = table
        self.state = type(self.state)(*fields)
        self.layout = {w.name: size for w, size in zip(groups.weights, groups.sizes, strict=True)}
        self.norms = self.measure(groups)
        self.dtype = torch.promote_types(groups.weights[0].tensor.dtype, torch.float32)


def _of_another_model(name: str) -> ValueError:
    return ValueError(
        f"This NormBudget holds multipliers for {name}, which the model lacks or has in another "
        "size. Make a new NormBudget for each model."
    )


class TextbookBudget(Budget):
    """α ← max(0, α + lr (Ω − max_value)), with Ω measured after each step."""

    state: State

    def __init__(
        self, selection: Selection, p: float, power: float, max_value: float, gains: textbook.Gains
    ) -> None:
        super().__init__(selection, p, power, max_value)
        self.gains = gains

    def init(self, value: Tensor) -> State:
        return init(value)

    def members(self) -> list[Weight]:
        """A weight that has joined stays, so that it keeps its multipliers while it is frozen."""
        trained = set(self.weights.trained)
        return [w for w in self.weights.selected if w in trained or w.name in self.layout]

    def is_met(self) -> Tensor:
        limit, state = torch.full_like(self.state.value, self.max_value), self.state
        now = is_met(state, limit, False, self.violation.to(limit.device))
        return is_met(state, limit, False).where(state.novelty < 1, now)

    def edit_gradients(self, step: Step) -> None:
        if (mine := self.weights.of(step.optimizer)) and (groups := self.groups()):
            self.add_gradient(groups, mine, step.weighting * self.state.value.to(groups.dtype))

    def loss_term(self) -> Tensor | float:
        if (groups := self.groups()) is None:
            return 0.0
        return (self.state.value * (self.measure(groups) ** self.power - self.max_value)).sum()

    def after_step(self, step: Step) -> None:
        if self.weights.of(step.optimizer) and (groups := self.groups()):
            self.norms = self.measure(groups)
            new = textbook.update(self.state, self.violation, self.gains, signed=False)
            self.commit(new, self.norms.isfinite(), groups, step)
