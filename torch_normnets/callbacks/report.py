"""The table that ends a fit."""

import math
from collections.abc import Sequence

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from torch_normnets.constraints.rules.base import Status


def show(trainer: Trainer, rows: Sequence[Sequence[str]]) -> None:
    """Beside the progress bar if there is one, and else in Lightning's log."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if not trainer.progress_bar_callback:
        rank_zero_info(text)
    elif trainer.is_global_zero:
        print(text, flush=True)


def report(trainer: Trainer, statuses: Sequence[Status]) -> None:
    rows = [
        (s.name, s.limit, f"{s.value:.4g}", f"{s.multiplier:.3g}", "yes" if s.is_met else "NO")
        for s in statuses
    ]
    if rows:
        show(trainer, [("constraint", "limit", "recent value", "multiplier", "met"), *rows])
    for status in statuses:
        if math.isnan(status.value):
            rank_zero_warn(
                f"The constraint {status.name} ({status.limit}) had no finite value in training, "
                "so it did nothing. Call it in training_step, and add the result to the loss."
            )
        elif not status.is_met:
            rank_zero_warn(
                f"The constraint {status.name} is not met: its limit is {status.limit}, and its "
                f"recent value is {status.value:.4g}, under a multiplier of "
                f"{status.multiplier:.3g}. Train for longer, loosen the limit, or check that the "
                "value is not detached and that the constraint's result is added to the loss."
            )
