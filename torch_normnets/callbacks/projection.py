"""Callbacks that put weights back into a set after every step."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from torch_normnets import arguments
from torch_normnets.callbacks.averaging import AverageKeeper, keeper_in, may_replace_weights
from torch_normnets.callbacks.base import is_kind, summary
from torch_normnets.callbacks.weights import WeightCallback
from torch_normnets.constraints import Ball, ConstraintSet, Shell
from torch_normnets.constraints.groups import Groups
from torch_normnets.constraints.projector import Projector, selection_for
from torch_normnets.constraints.selection import Params, Per
from torch_normnets.constraints.training import TrainedWeights


class Projection(WeightCallback):
    """After every optimizer step, moves the selected weights to the nearest point of a set.

    It logs the norms, the share of groups `at_limit`, and the `violation` that it removed.

    Args:
        onto: The set, such as `Sphere(1.0)` or `Box(-0.01, 0.01)`.
        params: A glob, a list of globs or a predicate `(name, parameter) -> bool`. By default,
            the weights of linear, convolution, embedding, attention and recurrent layers.
        per: What must lie in the set: each hidden `"unit"`, each `"tensor"`, or the `"global"`
            vector of all selected weights. A set of matrices takes each tensor, one unit a row.
        dim: The axis that counts the units. By default it follows from the layer's type.
        tangent: For a `Sphere`, also remove the radial part of the gradient.
        name: The section of its curves. Defaults to the name of the class.
    """

    def __init__(
        self,
        onto: ConstraintSet,
        *,
        params: Params = None,
        per: Per = "unit",
        dim: int | None = None,
        tangent: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(selection_for(type(self).__name__, onto, params, per, dim, tangent), name)
        self.onto, self.edits_gradients = onto, tangent
        self._projector: Projector | None = None
        self._violations: dict[str, Tensor] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if stage == "fit" and any(map(may_replace_weights, callbacks)) and not keeper_in(trainer):
            trainer.callbacks = [AverageKeeper(), *callbacks]  # type: ignore[attr-defined]

    def follow(self, weights: TrainedWeights, trainer: Trainer) -> None:
        self._projector = Projector(weights, self.onto, self.edits_gradients)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if is_kind(callback, "ModelPruning"):
                pruned = {(id(layer), name) for layer, name in callback._parameters_to_prune}
                for weight in weights.selected:
                    if (id(weight.layer), weight.attribute) in pruned:
                        self._projector.refuse_pruning(weight.name)

    def detach(self) -> None:
        super().detach()
        self._projector = None
        self._violations = {}

    def edit_gradients(self, optimizer: Optimizer, weighting: Tensor | float) -> None:
        if self._projector:
            self._projector.remove_radial_gradient(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        super().after_step(optimizer)
        if self._projector is None:
            return
        if self.is_logging_step():
            self._violations = self._projector.violations(optimizer) | self._violations
        self._projector.after_step(optimizer)

    def curves(self) -> dict[str, Tensor]:
        violations, self._violations = self._violations, {}
        weights = self.weights.scope() if self.weights else []
        if not weights:
            return {}
        groups = Groups(weights, self.selection.per)
        norms = groups.norms(self.onto.p if isinstance(self.onto, Ball) else 2)
        at_limit = {name: violation > 0 for name, violation in violations.items()}
        if isinstance(self.onto, (Ball, Shell)):
            slack = max(1e-5, 2 * groups.margin)
            if isinstance(self.onto, Ball):
                touching = norms >= self.onto.radius * (1 - slack)
            else:
                touching = norms >= self.onto.max_radius * (1 - slack)
                touching |= norms <= self.onto.min_radius * (1 + slack)
            at_limit = groups.by_name(touching)
        return {
            **summary("norm", groups.by_name(norms)),
            **summary(
                "at_limit", {name: x.to(torch.float32).mean() for name, x in at_limit.items()}
            ),
            **summary("violation", {name: x.max() for name, x in violations.items()}),
        }

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if keeper := keeper_in(trainer):
            keeper.project_model(self._projector_for(trainer, pl_module), for_good=False)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # SWA copies its average in here, for a last epoch that only renews batch statistics.
        if self._acted and (keeper := keeper_in(trainer)):
            keeper.project_model(self._projector_for(trainer, pl_module), for_good=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, pl_module)
        super().on_train_end(trainer, pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.global_step and (keeper := keeper_in(trainer)):
            keeper.project_checkpoint(self._projector_for(trainer, pl_module), checkpoint)

    def _projector_for(self, trainer: Trainer, model: LightningModule) -> Projector:
        """After the fit too, when EMA still swaps its average in to validate and to save."""
        return self._projector or Projector(self.select(trainer, model), self.onto, tangent=False)


class MaxNorm(Projection):
    """After every optimizer step, scales back each hidden unit that is longer than `max_value`.

    Shorter units are left bit for bit. This is `Projection(Ball(max_value, p))`; see it for the
    other arguments. For p = 1 and inf the nearest point is not a multiple of the unit.

    Example:
        >>> callback = MaxNorm(3.0, params="encoder.*")
    """

    def __init__(
        self,
        max_value: float,
        *,
        p: float = 2,
        params: Params = None,
        per: Per = "unit",
        dim: int | None = None,
        name: str | None = None,
    ) -> None:
        self.max_value = arguments.positive("max_value", max_value)
        super().__init__(Ball(max_value, p), params=params, per=per, dim=dim, name=name)
