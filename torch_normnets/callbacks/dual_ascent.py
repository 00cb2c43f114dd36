"""Steps a model's Lagrange constraints."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torch_normnets.callbacks.base import RuleCallback
from torch_normnets.constraints.rules.lagrange import Ascent, constraints_in

_MULTIPLIERS = "torch_normnets_multipliers"


class DualAscent(RuleCallback):
    """Moves the multiplier of each `LagrangeConstraint` in the model, once for each real step.

    Each move uses the mean violation over the step's batches and ranks. Under the constraint's
    attribute name it logs `multiplier`, `violation`, `val_violation` for calls in validation, and
    the count of `skipped_updates`, in which the value was absent from every batch. A fit ends with
    a table of the constraints, and a warning for each that is not met.

    Args:
        name: The section of its curves. Defaults to the name of the class.
    """

    rule: Ascent

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(Ascent(), name)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self.rule.adopt(pl_module)  # already now, as a tuner runs before `on_fit_start`

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.rule.end()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = checkpoint["state_dict"]
        for name, constraint in constraints_in(pl_module).items():
            # Weight averaging saves its own copy of the model, whose multipliers have never moved.
            live = constraint.state_dict(prefix=name + ".")
            state.update({key: value for key, value in live.items() if key in state})
            # From a single file, this strategy loads only parameters and buffers.
            if not getattr(trainer.strategy, "_save_distributed_checkpoint", True):
                checkpoint.setdefault(_MULTIPLIERS, {})[name] = constraint.state_dict()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for name, constraint in constraints_in(pl_module).items():
            if name in checkpoint.get(_MULTIPLIERS, {}):
                constraint.load_state_dict(checkpoint[_MULTIPLIERS][name])
