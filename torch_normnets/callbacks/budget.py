"""A limit on norms, held by Lagrange multipliers."""

import re
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.callbacks.base import RuleCallback
from torch_normnets.callbacks.spawn import Mailbox
from torch_normnets.constraints.multipliers.multiplier import Rate, gains_for
from torch_normnets.constraints.rules.budget import Budget, TextbookBudget
from torch_normnets.constraints.rules.held_budget import HeldBudget
from torch_normnets.constraints.weights.selection import Params, Per, Selection


class NormBudget(RuleCallback):
    """Holds Ω = ‖w‖ₚ^power at or below `max_value`, and trains toward the best weights within that.

    It reads the multiplier α from the gradient, adds α∇Ω to the gradient, and scales the weights
    back after the step. So the limit holds after every step, and any optimizer reaches the
    constrained optimum, which projection alone does only under SGD. Weights that start outside are
    brought in over a tenth of the run, and at most 1,000 steps. While they stay inside, α is 0 and
    training is unchanged bit for bit.

    It logs the norms, the multipliers, the `violation` Ω − max_value and the share of groups
    `at_limit`.

    Args:
        max_value: The budget of each group.
        p: 1 or 2. With 1, weights that do not earn their share become exactly zero. That keeps a
            mean gradient as large as the weights, in memory and in checkpoints.
        power: 1 limits the norm, and 2 its square.
        params: See `Projection`, also for `per`, `dim` and `name`. Each group has its own α.
        lr: A number gives the textbook rule instead: α ← max(0, α + lr (Ω − max_value)), with Ω
            measured after each step, and no scaling. The limit then holds only as training settles.
    """

    rule: Budget

    def __init__(
        self,
        max_value: float,
        *,
        p: float = 2,
        power: float = 1,
        params: Params = None,
        per: Per = "global",
        dim: int | None = None,
        lr: Rate = "auto",
        name: str | None = None,
    ) -> None:
        selection = Selection(type(self).__name__, params, per, dim)
        terms = selection, p, power, arguments.positive("max_value", max_value)
        gains = gains_for(lr)
        super().__init__(TextbookBudget(*terms, gains) if gains else HeldBudget(*terms), name)
        self._mailbox = Mailbox()
        self._key = self._generate_state_key(
            name=name,
            max_value=self.max_value,
            p=int(p),
            power=self.rule.power,
            params=_stable(params),
            per=per,
            dim=dim,
        )

    @property
    def max_value(self) -> float:
        """It can be assigned during a fit."""
        return self.rule.max_value

    @max_value.setter
    def max_value(self, value: float) -> None:
        self.rule.max_value = arguments.positive("max_value", value)

    @property
    def multiplier(self) -> Tensor:
        """The current α: a scalar if `per="global"`, else one for each group, in order."""
        return self._shaped(self._collected().state.value)

    @property
    def violation(self) -> Tensor:
        """Ω − max_value after the last step, shaped like `multiplier`."""
        return self._shaped(self._collected().violation)

    @property
    def satisfied(self) -> bool:
        """Whether every group is within the budget; with a number for `lr`, in the recent mean."""
        return bool(self._collected().is_met().all())

    @property
    def state_key(self) -> str:
        return self._key

    def state_dict(self) -> dict[str, Any]:
        return self._collected().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._collected().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._collected()
        return self.__dict__

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._collected()
        super().setup(trainer, pl_module, stage)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Carry on from the state of a budget that differed only in its limit."""
        saved = checkpoint.get("callbacks", {})
        claimed = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
        kin = [k for k in saved.keys() - claimed if _without_limit(k) == _without_limit(self._key)]
        if self._key not in saved and len(kin) == 1:
            saved[self._key] = saved.pop(kin[0])

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.local_rank == 0:
            self._mailbox.send(self.rule.state_dict)

    def _collected(self) -> Budget:
        if state := self._mailbox.collect():
            self.rule.load_state_dict(state)
        return self.rule

    def _shaped(self, values: Tensor) -> Tensor:
        values = values.to(self.rule.dtype, copy=True)
        return values[0] if self.rule.selection.per == "global" else values


def _without_limit(key: object) -> str:
    return re.sub(r"'max_value': [^,]*", "", str(key))


def _stable(params: Params) -> object:
    """A description that is the same in the next run, and tells most predicates apart."""
    if not callable(params):
        return params if params is None or isinstance(params, str) else list(params)
    code = getattr(params, "__code__", None)
    captured = [cell.cell_contents for cell in getattr(params, "__closure__", None) or ()]
    defaults = [*(getattr(params, "__defaults__", None) or ()), *getattr(params, "args", ())]
    literals = [*(code.co_consts if code else ()), *captured, *defaults]
    name = getattr(params, "__name__", type(params).__name__)
    return [name, *(literal for literal in literals if isinstance(literal, str))]
