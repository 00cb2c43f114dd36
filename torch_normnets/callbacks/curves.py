"""Writes curves where loggers, checkpoints and early stopping find them."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from torch_normnets.constraints.weights.layers import is_kind


def publish(trainer: Trainer, curves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Show them to monitors, with one transfer from the device. `self.log` costs a step each."""
    if not curves:
        return {}
    device = next(iter(curves.values())).device
    values = torch.stack([x.float().to(device).squeeze() for x in curves.values()]).cpu()
    on_host = dict(zip(curves, values, strict=True))
    trainer.callback_metrics.update(on_host)
    return on_host


def write_scalars(trainer: Trainer, curves: Mapping[str, Tensor]) -> None:
    trainer._logger_connector.log_metrics(publish(trainer, curves))


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning writes metrics on this step. Logging takes as long as a small step."""
    return trainer._logger_connector.should_update_logs


def logged_step(trainer: Trainer) -> int:
    """The step under which Lightning files this batch's own metrics."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def tensorboards(trainer: Trainer) -> list[Any]:
    """The `SummaryWriter`s of the Trainer's loggers, on the rank that writes."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if is_kind(logger, "TensorBoardLogger")]  # type: ignore[attr-defined]


def readers(trainer: Trainer, prefixes: list[str]) -> list[Any]:
    """The callbacks and schedulers that monitor a curve, or put one in a file name."""
    return [
        reader
        for reader in (*trainer.callbacks, *trainer.lr_scheduler_configs)  # type: ignore[attr-defined]
        for text in [f"{getattr(reader, 'monitor', '')} {getattr(reader, 'filename', '')}"]
        if any(f"{prefix}/" in text for prefix in prefixes)
    ]


def reads_after_this_batch(trainer: Trainer, reader: Any) -> bool:
    every = getattr(reader, "_every_n_train_steps", 0)
    is_timed = getattr(reader, "_train_time_interval", None) is not None
    is_due = every > 0 and trainer.global_step % every == 0
    return is_due or is_timed or getattr(reader, "interval", None) == "step"
