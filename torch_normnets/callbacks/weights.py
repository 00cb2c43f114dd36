"""The base of callbacks that act on selected weights and their gradients."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from torch_normnets.callbacks.base import StepCallback, pending_scale
from torch_normnets.constraints.hooks import Closure, has_gradients, unwrapped
from torch_normnets.constraints.selection import Selection
from torch_normnets.constraints.training import TrainedWeights


class WeightCallback(StepCallback):
    """Selects weights when a fit starts, and edits each gradient of theirs exactly once.

    The edit belongs in `on_before_optimizer_step`, ahead of clipping. That hook does not fire for
    `use_pl_optimizer=False` or inside a tuner, so the optimizer's own hook stands in for it there.
    """

    edits_gradients = False

    def __init__(self, selection: Selection, name: str | None) -> None:
        super().__init__(name)
        self.selection = selection
        self.weights: TrainedWeights | None = None
        self._backwards = 0
        self._weighting: Tensor | float | None = None
        self._inside_closure = self._acted = False

    def edit_gradients(self, optimizer: Optimizer, weighting: Tensor | float) -> None:
        """`weighting` is what the loss was multiplied by, for accumulation or by a scaler."""

    def loss_term(self) -> Tensor | float:
        """The value that goes with the edit, for optimizers that search along a line."""
        return 0.0

    def follow(self, weights: TrainedWeights, trainer: Trainer) -> None:
        """The weights of this fit are known."""

    def select(self, trainer: Trainer, model: LightningModule) -> TrainedWeights:
        weights = TrainedWeights(model, self.selection)
        weights.begin([unwrapped(optimizer) for optimizer in trainer.optimizers])
        return weights

    def attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.weights = weights = self.select(trainer, pl_module)
        weights.refuse_if_idle()
        self.follow(weights, trainer)
        self._backwards, self._acted = 0, False
        rank_zero_info(f"{self._prefix} (per {self.selection.per}): {weights.describe()}")

    def optimizers_changed(self, optimizers: list[Optimizer]) -> None:
        if self.weights:
            self.weights.begin(optimizers)

    def detach(self) -> None:
        super().detach()
        self.weights = self._weighting = None

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._backwards += 1

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # A term in the loss would count once for each batch of a short group, and not at all for a
        # batch that returned None.
        share = self._backwards / trainer.accumulate_grad_batches
        share, self._backwards = share if pl_module.automatic_optimization else 1.0, 0
        if self.edits_gradients:
            optimizer = unwrapped(optimizer)
            self._edit(optimizer, share * pending_scale(trainer, optimizer) if share else None)

    def before_step(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        if not self.edits_gradients:
            return closure
        if closure is None:
            self._edit_unless_done(optimizer)
            return None

        def evaluate() -> Any:
            if self._inside_closure:  # wrapped twice, by a step that calls `super().step()`
                return closure()
            self._weighting, self._inside_closure = None, True
            try:
                loss = closure()
            finally:
                self._inside_closure = False
            self._edit_unless_done(optimizer)
            if loss is None or not _reads_the_loss(optimizer):
                return loss
            return loss + self._weighting * self.loss_term()  # type: ignore[operator]

        return evaluate

    def after_step(self, optimizer: Optimizer) -> None:
        self._weighting = None
        self._acted = self._acted or bool(self.weights and self.weights.of(optimizer))

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._weighting = None  # a scaler may have withheld the step
        super().on_train_batch_end(trainer, *args, **kwargs)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._undrawn and self.weights and not self._acted:
            rank_zero_warn(f"{self._prefix}: {self.weights.describe()} stayed frozen to the end.")
        super().on_train_end(trainer, pl_module)

    def _edit_unless_done(self, optimizer: Optimizer) -> None:
        if self._weighting is None:
            scale = getattr(optimizer, "grad_scale", None)
            self._edit(optimizer, 1.0 if scale is None else scale)

    def _edit(self, optimizer: Optimizer, weighting: Tensor | float | None) -> None:
        self._weighting = 0.0
        if weighting is not None and has_gradients(optimizer):
            self._weighting = weighting
            self.edit_gradients(optimizer, weighting)


def _reads_the_loss(optimizer: Optimizer) -> bool:
    from_torch = type(optimizer).__module__.startswith(torch.optim.__name__)
    return isinstance(optimizer, LBFGS) or not from_torch
