"""Callbacks that put weights back into a set after every step."""

from lightning.pytorch import LightningModule, Trainer

from torch_normnets import arguments
from torch_normnets.callbacks.stateful import StatefulCallback
from torch_normnets.constraints import Ball, ConstraintSet
from torch_normnets.constraints.rules.projection import Projector
from torch_normnets.constraints.weights.layers import is_kind
from torch_normnets.constraints.weights.selection import Center, Params, Per, Selection


class _Projecting(StatefulCallback[Projector]):
    """Neither public class inherits from the other, or `configure_callbacks` would drop one."""

    @property
    def onto(self) -> ConstraintSet:
        """The set. It can be assigned during a fit."""
        return self.rule.onto

    @onto.setter
    def onto(self, onto: ConstraintSet) -> None:
        self.rule.assign(onto)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pruners = [c for c in trainer.callbacks if is_kind(c, "ModelPruning")]  # type: ignore[attr-defined]
        pruned = {(id(layer), name) for c in pruners for layer, name in c._parameters_to_prune}
        for weight in self.rule.weights.selected:
            if (id(weight.layer), weight.attribute) in pruned:
                self.rule.refuse_pruning(weight.name, self.onto)


class Projection(_Projecting):
    """Moves the selected weights to the nearest point of a set, at first and after every step.

    It logs the norms, the share of groups `at_limit`, and the `violation` that it removed.

    Args:
        onto: The set, such as `Sphere(1.0)` or `Box(-0.01, 0.01)`.
        params: A glob, a list of globs or a predicate `(name, parameter) -> bool`. By default,
            the weights of linear, convolution, embedding, attention and recurrent layers.
        per: What must lie in the set: each hidden `"unit"`, each `"tensor"`, or the `"global"`
            vector of all selected weights. A set of matrices takes each tensor, one unit a row.
        dim: The axis that counts the units. By default it follows from the layer's type.
        tangent: Take out of the gradient what the set would undo, so that any optimizer finds the
            best weights within it. By default this is done for every convex or smooth set, unless
            it would change nothing, or the gradient is sparse. False is projection alone.
        relative: Scale the set, for each group, by that group's own norm when the first fit starts.
            Those norms are saved in checkpoints.
        center: `"initial"` places the set around the weights of that moment, such as pretrained
            ones. A copy of them is kept in memory and in checkpoints.
        blocks: Split the units into this many equal blocks, such as the gates of an LSTM or fused
            attention projections, and treat each as its own tensor.
        name: The section of its curves. Defaults to the name of the class.
    """

    def __init__(
        self,
        onto: ConstraintSet,
        *,
        params: Params = None,
        per: Per = "unit",
        dim: int | None = None,
        tangent: bool | None = None,
        relative: bool = False,
        center: Center = None,
        blocks: int = 1,
        name: str | None = None,
    ) -> None:
        selection = Selection(type(self).__name__, params, per, dim, relative, center, blocks)
        rule = Projector(selection, onto, tangent)
        super().__init__(rule, name, onto, p=rule.p, matrices=onto.axes == 2)


class MaxNorm(_Projecting):
    """After every optimizer step, scales back each hidden unit that is longer than `max_value`.

    Shorter units are left bit for bit. This is the textbook rule, or
    `Projection(Ball(max_value, p), tangent=False)`; see that for the other arguments. For p = 1 and
    inf the nearest point is not a multiple of the unit.

    Example:
        >>> callback = MaxNorm(3.0, params="encoder.*")
        >>> callback = MaxNorm(2.0, relative=True)  # twice each unit's first length
    """

    def __init__(
        self,
        max_value: float,
        *,
        p: float = 2,
        params: Params = None,
        per: Per = "unit",
        dim: int | None = None,
        relative: bool = False,
        center: Center = None,
        blocks: int = 1,
        name: str | None = None,
    ) -> None:
        ball = Ball(arguments.positive("max_value", max_value), p)
        selection = Selection(type(self).__name__, params, per, dim, relative, center, blocks)
        super().__init__(Projector(selection, ball, tangent=False), name, ball.radius, p=float(p))

    @property
    def max_value(self) -> float:
        """It can be assigned during a fit."""
        return self.onto.radius  # type: ignore[attr-defined]

    @max_value.setter
    def max_value(self, value: float) -> None:
        self.onto = Ball(arguments.positive("max_value", value), self.onto.p)  # type: ignore[attr-defined]
