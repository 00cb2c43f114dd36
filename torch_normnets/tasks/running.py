"""Runs a task in one call, with a Trainer that stays out of sight."""

import logging
import math
import warnings
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.warnings import PossibleUserWarning


def run(task: LightningModule, device: torch.device, options: dict[str, Any], **data: Any) -> None:
    """Fit for one epoch on `device`, and leave the task there."""
    defaults = {
        "accelerator": device.type,
        "devices": [device.index or 0] if device.type == "cuda" else 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(), torch.enable_grad():
            # Hints about options that we chose, and that the caller cannot act on.
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", ".*(`val_dataloader`|LeafSpec)")
            Trainer(**{**defaults, **options}).fit(task, **data)
    finally:
        log.setLevel(level)
    task.to(device)


def planned_steps(task: LightningModule) -> int:
    steps = task.trainer.estimated_stepping_batches
    if not 0 < steps < math.inf:
        raise ValueError(
            f"{type(task).__name__} spreads its schedule over the run, so it must know the length. "
            "Give the Trainer max_steps."
        )
    return int(steps)
