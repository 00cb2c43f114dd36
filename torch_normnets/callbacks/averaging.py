"""Keeps weights in their set when another callback replaces them, as weight averaging does."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from torch_normnets.callbacks.base import is_kind
from torch_normnets.constraints.projector import Projector

_UNPROJECTED = "torch_normnets_unprojected_average"


def may_replace_weights(callback: Callback) -> bool:
    """True for Lightning's averaging and pruning, and for any callback that we do not know."""
    known = type(callback).__module__.split(".")[0]
    harmless = known in ("lightning", "pytorch_lightning", "torch_normnets")
    return not harmless or is_kind(
        callback, "WeightAveraging", "StochasticWeightAveraging", "ModelPruning"
    )


def keeper_in(trainer: Trainer) -> "AverageKeeper | None":
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((callback for callback in callbacks if isinstance(callback, AverageKeeper)), None)


class AverageKeeper(Callback):
    """Shows projected weights to validation and checkpoints, and hides them from the average.

    It goes first among the callbacks, so that it has undone a projection by the time that the
    averaging callback takes its weights back.
    """

    def __init__(self) -> None:
        self._originals: list[tuple[Tensor, Tensor]] = []

    @torch.no_grad()
    def project_model(self, projector: Projector, *, for_good: bool) -> None:
        current = {weight: weight.tensor for weight in projector.weights.scope()}
        for weight, projected in projector.corrections(current).items():
            if not for_good:
                self._originals.append((weight.tensor, weight.tensor.clone()))
            weight.tensor.copy_(projected)

    def project_checkpoint(self, projector: Projector, checkpoint: dict[str, Any]) -> None:
        state = checkpoint["state_dict"]
        saved = {w: state[w.keys[0]] for w in projector.weights.scope() if w.keys[0] in state}
        for weight, projected in projector.corrections(saved).items():
            for key in state.keys() & weight.keys:
                checkpoint.setdefault(_UNPROJECTED, {}).setdefault(key, state[key])
                state[key] = projected

    @torch.no_grad()
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        while self._originals:
            tensor, original = self._originals.pop()
            tensor.copy_(original)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["state_dict"].update(checkpoint.get(_UNPROJECTED, {}))
