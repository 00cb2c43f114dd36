"""A limit on norms, held by Lagrange multipliers."""

from torch import Tensor

from torch_normnets import arguments
from torch_normnets.callbacks.stateful import StatefulCallback
from torch_normnets.constraints.multipliers.multiplier import Rate, gains_for
from torch_normnets.constraints.rules.budget import Budget, TextbookBudget
from torch_normnets.constraints.rules.held_budget import HeldBudget
from torch_normnets.constraints.weights.selection import Center, Params, Per, Selection


class NormBudget(StatefulCallback[Budget]):
    """Holds Ω = ‖w‖ₚ^power at or below `max_value`, and trains toward the best weights within that.

    It takes out of the gradient what the budget would undo, and projects after the step. So the
    limit holds after every step, and any optimizer reaches the constrained optimum. The multiplier
    α is read from what was taken out. Weights that start outside are brought in over a tenth of the
    run, and at most 1,000 steps; what a Trainer validates and saves is inside even then. While
    they stay inside, α is 0 and training is unchanged bit for bit.

    It logs the norms, the multipliers, the `violation` Ω − max_value and the share of groups
    `at_limit`.

    Args:
        max_value: The budget of each group.
        p: 1 or 2. With 1, weights that do not earn their share become exactly zero.
        power: 1 limits the norm, and 2 its square.
        params: See `Projection`, also for `per`, `dim`, `blocks` and `name`. Each group has its
            own α.
        lr: A number gives the textbook rule instead: α ← max(0, α + lr (Ω − max_value)), with Ω
            measured after each step, and no projection. The limit holds only as training settles.
        relative: Divide each group's norm by its norm when the first fit starts.
        center: `"initial"` measures the distance from the weights of that moment.
    """

    _always_has_state = True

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
        relative: bool = False,
        center: Center = None,
        blocks: int = 1,
        name: str | None = None,
    ) -> None:
        selection = Selection(type(self).__name__, params, per, dim, relative, center, blocks)
        terms = selection, p, power, arguments.positive("max_value", max_value)
        gains = gains_for(lr)
        rule = TextbookBudget(*terms, gains) if gains else HeldBudget(*terms)
        super().__init__(rule, name, rule.max_value, p=int(p), power=rule.power)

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

    def _shaped(self, values: Tensor) -> Tensor:
        values = values.to(self.rule.dtype, copy=True)
        return values[0] if self.rule.selection.per == "global" else values
