"""Watches norms without limiting them."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from torch_normnets.callbacks.base import RuleCallback
from torch_normnets.callbacks.curves import logged_step, tensorboards
from torch_normnets.callbacks.report import show
from torch_normnets.constraints.rules.monitor import Monitor
from torch_normnets.constraints.weights.selection import Params, Per, Selection

_FIRST_NORMS = "torch_normnets_first_norms"


class ParameterNormMonitor(RuleCallback):
    """Logs the norms of the selected weights, which shows what limit to choose. It changes nothing.

    It draws the norm of each group, the `global_norm` of all, and in TensorBoard a histogram of
    each tensor's unit norms. A fit ends with a table of how far each layer has grown from its
    start, in the terms of `MaxNorm(..., relative=True)`.

    Args:
        p: 1, 2 or inf.
        params: See `Projection`, also for `per`, `dim` and `name`.
    """

    rule: Monitor

    def __init__(
        self,
        *,
        p: float = 2,
        params: Params = None,
        per: Per = "unit",
        dim: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(Monitor(Selection(type(self).__name__, params, per, dim), p), name)

    def drawn(self, trainer: Trainer, prefix: str) -> None:
        for writer in tensorboards(trainer):
            for name, values in self.rule.norms.items():
                if values.numel() > 1 and values.isfinite().all():
                    tag = f"{prefix}/unit_norms/{name}"
                    writer.add_histogram(tag, values, logged_step(trainer), bins="sqrt")

    def summarize(self, trainer: Trainer) -> None:
        growth, per = self.rule.growth(), self.rule.selection.per
        if growth and per == "global":
            first, last = (
                torch.cat(x).norm(self.rule.p, 0, True) for x in zip(*growth.values(), strict=True)
            )
            growth["all"] = first, last
        rows = [["layer", "first norm", "last norm", "growth", "largest growth"]]
        for name, (first, last) in growth.items():
            ratios = (last / first)[first > 0]
            grown = (ratios.median(), ratios.max()) if len(ratios) else ()
            norms = [f"{x.median():.3g}" for x in (first, last)]
            rows.append([name, *norms, *([f"{x:.2f}x" for x in grown] or ["from zero", ""])])
        if per == "unit":
            rows[0][0] = "layer (its median unit)"
        if growth:
            show(trainer, rows if per == "unit" else [row[:-1] for row in rows])

    # Not in `state_dict`, where Lightning would refuse two monitors whose arguments look alike.
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint.setdefault(_FIRST_NORMS, {})[self._key(trainer)] = self.rule.state_dict()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if state := checkpoint.get(_FIRST_NORMS, {}).get(self._key(trainer)):
            self.rule.load_state_dict(state)

    def _key(self, trainer: Any) -> str:
        place = [c for c in trainer.callbacks if isinstance(c, ParameterNormMonitor)].index(self)
        return f"{place} {self.rule.p:g} {self.rule.selection.per} {self.rule.selection.dim}"
