"""Keeps weights in their set when another callback stands in for them, as weight averaging does."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from torch_normnets.constraints.driver import Driver, restore
from torch_normnets.constraints.weights.sharding import is_sharded
from torch_normnets.constraints.weights.weight import Weight

_UNPROJECTED = "torch_normnets_unprojected_average"


class AverageKeeper(Callback):
    """Hides from the average the projections that validation and checkpoints are shown.

    It goes first among the callbacks, so that it has undone a projection by the time that the
    averaging callback takes its weights back.
    """

    # Lightning skips these, and a call to each would cost more than a small projection.
    on_train_batch_start = on_before_zero_grad = on_before_backward = None  # type: ignore[assignment]
    on_after_backward = on_before_optimizer_step = on_train_batch_end = None  # type: ignore[assignment]

    def __init__(self) -> None:
        self.originals: dict[Weight, Tensor] = {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        restore(reversed(self.originals.items()))
        self.originals = {}

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.get("state_dict", {}).update(checkpoint.get(_UNPROJECTED, {}))


@torch.no_grad()
def repair_checkpoint(driver: Driver, checkpoint: dict[str, Any]) -> None:
    """For saved weights that are not the model's own. Nothing can average a sharded model."""
    state, scope = (
        checkpoint["state_dict"],
        {w for rule in driver.limits for w in rule.weights.scope},
    )
    if any(is_sharded(weight.tensor) for weight in scope):
        return
    saved = {w: state[k] for w in scope for k, x in w.keys.items() if x is w.tensor and k in state}
    live = {w: w.tensor.data for w, x in saved.items() if x.data_ptr() != w.tensor.data_ptr()}
    try:
        for weight in live:
            weight.tensor.data = torch.empty_like(weight.tensor).copy_(saved[weight])
        for weight in driver.repair(keeps_originals=True, in_full=True) if live else ():
            for key in state.keys() & weight.keys:
                checkpoint.setdefault(_UNPROJECTED, {})[key], alias = state[key], weight.keys[key]
                state[key] = weight.tensor.data.as_strided(alias.shape, alias.stride())
    finally:
        for weight, data in live.items():
            weight.tensor.data = data
