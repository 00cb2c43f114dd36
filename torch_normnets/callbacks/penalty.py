"""A fixed penalty on norms."""

from torch_normnets import arguments
from torch_normnets.callbacks.stateful import StatefulCallback
from torch_normnets.constraints.rules.penalty import Penalty
from torch_normnets.constraints.weights.selection import Center, Params, Per, Selection


class NormPenalty(StatefulCallback[Penalty]):
    """Trains as if `strength` × Σ ‖w‖ₚ^power were in the loss, with one term for each group.

    A penalty is a limit in disguise: where training settles, the weights also minimise the loss
    within the ball whose radius is their own norm. That norm is logged as `implied_radius`.

    Args:
        strength: The weight of the penalty.
        p: 1 or 2.
        power: Defaults to `p`, which gives weight decay or the lasso. `power=1` with `per="unit"`
            is the group lasso.
        params: See `Projection`, also for `per`, `dim`, `blocks` and `name`.
        relative: Divide each group's norm by its norm when the first fit starts.
        center: `"initial"` measures the distance from the weights of that moment. With the other
            defaults that is L2-SP (Li, Grandvalet and Davoine, 2018).
    """

    def __init__(
        self,
        strength: float,
        *,
        p: float = 2,
        power: float | None = None,
        params: Params = None,
        per: Per = "global",
        dim: int | None = None,
        relative: bool = False,
        center: Center = None,
        blocks: int = 1,
        name: str | None = None,
    ) -> None:
        selection = Selection(type(self).__name__, params, per, dim, relative, center, blocks)
        rule = Penalty(selection, p, p if power is None else power)
        rule.strength = arguments.non_negative("strength", strength)
        super().__init__(rule, name, rule.strength, p=int(p), power=rule.power)

    @property
    def strength(self) -> float:
        """It can be assigned during a fit."""
        return self.rule.strength

    @strength.setter
    def strength(self, value: float) -> None:
        self.rule.strength = arguments.non_negative("strength", value)
