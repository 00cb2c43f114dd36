"""Steps a model's Lagrange constraints."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from torch_normnets.callbacks.base import StepCallback, pending_scale, summary
from torch_normnets.constraints import LagrangeConstraint
from torch_normnets.constraints.hooks import Closure, has_gradients, took_effect, unwrapped
from torch_normnets.constraints.lagrange import observe_gradient

_MOST_CURVES = 16


class DualAscent(StepCallback):
    """Moves the multiplier of each `LagrangeConstraint` in the model, once for each real step.

    Each move uses the mean violation over the step's batches and ranks. Under the constraint's
    attribute name it logs `multiplier`, `violation` and the count of `skipped_updates`, which are
    those whose value was not finite.

    Args:
        name: The section of its curves. Defaults to the name of the class.
    """

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name)
        self._constraints: dict[str, LagrangeConstraint] = {}
        self._attempted = self._had_backward = False
        self._before_batch: list[Tensor | None] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._adopt(pl_module)  # already now, as a tuner runs before `on_fit_start`

    def attach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adopt(pl_module)
        if not self._constraints:
            raise ValueError(
                f"DualAscent found no LagrangeConstraint in {type(pl_module).__name__}. Assign "
                "each to an attribute of the model, or put them in a ModuleList or ModuleDict."
            )

    def detach(self) -> None:
        super().detach()
        for constraint in self._constraints.values():
            constraint._has_stepper, constraint._unheeded_steps = False, 0
        self._discard()
        self._constraints, self._before_batch = {}, []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._discard()
        for constraint in self._constraints.values():
            constraint.train()  # Lightning leaves a model in eval mode if it finds it so

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_start(trainer, *args, **kwargs)
        self._before_batch = [constraint._total for constraint in self._constraints.values()]
        self._had_backward = not trainer.lightning_module.automatic_optimization

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._had_backward = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self._forget_a_batch_that_returned_none()
        self._attempted = True
        optimizer = unwrapped(optimizer)  # here the gradient is not yet clipped
        observe_gradient(self._constraints.values(), optimizer, pending_scale(trainer, optimizer))

    def before_step(self, optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        if closure is None:
            return None
        evaluations = 0

        def evaluate() -> Any:
            nonlocal evaluations
            if evaluations:  # of a line search's trial points, only the last counts
                self._discard()
            evaluations += 1
            return closure()

        return evaluate

    def after_step(self, optimizer: Optimizer) -> None:
        if has_gradients(optimizer):
            observe_gradient(self._constraints.values(), optimizer)
            for constraint in self._constraints.values():
                constraint._step(took_effect(optimizer))
                constraint.dual.shield_curvature(optimizer)
            self._attempted = False

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._forget_a_batch_that_returned_none()
        if self._attempted:  # and withheld, by a scaler or for want of gradients
            self._discard()
        self._attempted = False
        super().on_train_batch_end(trainer, *args, **kwargs)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Weight averaging saves its own copy of the model, whose multipliers have never moved.
        state = checkpoint["state_dict"]
        for name, constraint in _constraints_in(pl_module).items():
            live = constraint.state_dict(prefix=name + ".")
            state.update({key: value for key, value in live.items() if key in state})

    def curves(self) -> dict[str, Tensor]:
        curves: dict[str, Tensor] = {}
        for path, constraint in self._constraints.items():
            name = path.replace("_orig_mod.", "")
            shown = {"multiplier": constraint.dual.value, "violation": constraint.violation}
            for curve, values in shown.items():
                one_by_one = 1 < values.numel() <= _MOST_CURVES
                parts = enumerate(values.flatten()) if one_by_one else [("", values)]
                curves |= summary(f"{name}/{curve}", {str(i): part for i, part in parts})
            curves[f"{name}/skipped_updates"] = constraint.dual.state["skipped"].max()
        return curves

    def _adopt(self, model: LightningModule) -> None:
        self._constraints = _constraints_in(model)
        for constraint in self._constraints.values():
            constraint._has_stepper = True

    def _forget_a_batch_that_returned_none(self) -> None:
        if not self._had_backward:
            for constraint, total in zip(
                self._constraints.values(), self._before_batch, strict=True
            ):
                constraint._total = total
        self._had_backward = True

    def _discard(self) -> None:
        for constraint in self._constraints.values():
            constraint.discard()


def _constraints_in(model: LightningModule) -> dict[str, LagrangeConstraint]:
    return {name: m for name, m in model.named_modules() if isinstance(m, LagrangeConstraint)}
