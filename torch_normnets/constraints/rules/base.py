"""What the driver asks of a rule."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from torch_normnets.constraints.weights.anchor import Anchor
from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.trained import TrainedWeights, listed
from torch_normnets.constraints.weights.weight import Weight


@dataclass
class Clock:
    done: int = 0
    total: int | None = None
    """The steps of the whole run, if known."""


@dataclass
class Step:
    optimizer: Optimizer
    scale: Tensor | float = 1.0
    """What a scaler has multiplied the gradients by, and the optimizer will divide them by."""
    weighting: Tensor | float = 1.0
    """That, times the share of a full step's batches that they come from."""
    evaluations: int = 0
    """Of its closure. A line search has many."""
    took_effect: Tensor | bool = True
    """False on the device if a fused optimizer skipped it after an overflow."""
    losses: list[tuple[Tensor, Tensor | float]] = field(default_factory=list)
    """Of its backward passes, each with what a scaler multiplied it by."""

    @property
    def searches(self) -> bool:
        """Whether the optimizer goes through many points, which must share one objective."""
        return isinstance(self.optimizer, LBFGS)


class Status(NamedTuple):
    """Of a constraint. Of several entries, the numbers are those of the worst."""

    name: str
    limit: str
    value: float
    multiplier: float
    is_met: bool


class Rule:
    """For each real step, the driver calls `edit_gradients` on each gradient, then `after_step`."""

    owner: str
    """The class that users know it by, for messages."""
    order = 0
    """Lower ones go first."""
    needs_steps = False
    """Whether it is lost on an update that no optimizer makes."""
    holds_limit = False
    """Whether it is a `WeightRule` whose weights are in their set after every step."""
    measures = False
    """Whether curves will be read after the next step, which may then record more."""

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        """Take references to the model's parts, which by now are placed and sharded."""

    def start(self) -> None:
        """The first training batch is next, so any weights that will be loaded are."""

    def is_waiting(self) -> bool:
        """Whether it has yet to see the weights that training starts from."""
        return False

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """These replace the optimizers so far."""

    def finish(self) -> None:
        """The last step of the run has been taken."""

    def end(self) -> None:
        """Drop those references, so that it can be pickled and used again."""

    def edit_gradients(self, step: Step) -> None:
        pass

    def loss_term(self) -> Tensor | float:
        """The value that goes with the edit, for optimizers that search along a line."""
        return 0.0

    def after_step(self, step: Step) -> None:
        pass

    def discard(self) -> None:
        """The gradients so far will not be stepped on."""

    def forget_step(self) -> None:
        """The step was taken or withheld, so what was kept for it can go."""

    def before_retrial(self) -> None:
        """A line search is about to evaluate another point."""

    def is_adapting(self) -> bool:
        """Whether it changes the objective from step to step by a rule of ours."""
        return False

    def curves(self) -> dict[str, Tensor]:
        """The current value of each curve. Every rank calls this."""
        return {}

    def statuses(self, label: str) -> list[Status]:
        return []

    def is_feasible(self) -> bool:
        return all(status.is_met for status in self.statuses(""))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class WeightRule(Rule):
    """A rule on selected weights. If it `holds_limit`, it has `holds` and `enforce`."""

    weights: TrainedWeights
    only_shrinks = False
    """Whether `enforce` only moves entries toward zero, and no such move can leave its set."""
    p: float = 2
    """The norm that a relative limit is a multiple of."""

    def __init__(self, selection: Selection) -> None:
        self.selection, self.owner = selection, selection.owner
        self.anchor = Anchor(selection)

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        self.weights = TrainedWeights(model, self.selection, self._place)
        self.follow(optimizers)
        self.weights.refuse_if_idle()
        if left_out := self.selection.left_out(model, self.weights.selected):
            warnings.warn(
                f"{self.owner} leaves out {listed(left_out)}, as it does not know their "
                "layers. To select them, name them in params= and say with dim= where their units "
                "are. To leave them out in silence, select the others by name or by a predicate.",
                stacklevel=2,
            )

    def start(self) -> None:
        if not self.anchor.is_of(self.weights.selected):
            raise ValueError(
                f"This {self.owner} remembers where the weights of another model started. Make a "
                "new one for each model. To carry on with a copy of that model, resume from its "
                "checkpoint, or hand the new callback the old one's state_dict()."
            )
        self.groups()

    def is_waiting(self) -> bool:
        return self.selection.is_anchored and self.anchor.is_empty and bool(self.weights.scope)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        self.weights.follow(optimizers)

    def end(self) -> None:
        vars(self).pop("weights", None)
        self.anchor.offload()

    def edit_gradients(self, step: Step) -> None:
        if self.selection.is_anchored:  # a layer that joins is recorded before it moves
            self.weights.of(step.optimizer)
            self.groups()

    def state_dict(self) -> dict[str, Any]:
        return self.anchor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.anchor.load_state_dict(state)
        if "weights" in vars(self):
            self.weights.regroup()

    def first_norms(self, weights: Sequence[Weight]) -> dict[str, Tensor]:
        """Of each group. A global group's is put together from those of its tensors."""
        groups = Groups(weights, "unit" if self.selection.per == "unit" else "tensor")
        return groups.by_name(groups.norms(self.p))

    def norm_curves(self, groups: Groups, norms: Tensor) -> dict[str, Tensor]:
        curves = summary("norm", groups.by_name(norms))
        if self.selection.relative:
            curves |= summary("relative_norm", groups.by_name(groups.relative(norms, self.p)))
        return curves

    def groups(self) -> Groups | None:
        """Of all the weights that it applies to now."""
        return self.weights.groups(self.weights.scope) if self.weights.scope else None

    def holds(self) -> bool:
        """Whether the weights are in the set, to rounding. It waits for the device."""
        return True

    def enforce(self) -> None:
        """Put them there."""

    def is_entering(self) -> bool:
        """Whether it is still bringing in weights that started outside, a little at each step."""
        return False

    def _place(self, weights: Sequence[Weight]) -> None:
        if self.selection.is_anchored:
            self.anchor.place(weights, self.first_norms, self.p)


def summary(curve: str, by_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One curve for each single value, and the mean and the maximum of each set of values."""
    curves = {}
    for name, values in by_name.items():
        suffix = f"/{name}" if name else ""
        if values.numel() == 1:
            curves[curve + suffix] = values
        elif values.numel() > 1:
            curves[f"{curve}_mean{suffix}"] = values.mean()
            curves[f"{curve}_max{suffix}"] = values.max()
    return curves


def shares(curve: str, by_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return summary(curve, {name: flags.float().mean() for name, flags in by_name.items()})
