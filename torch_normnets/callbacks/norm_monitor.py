"""Watches norms without limiting them."""

from lightning.pytorch import Trainer

from torch_normnets.callbacks.base import RuleCallback
from torch_normnets.callbacks.curves import logged_step, tensorboards
from torch_normnets.constraints.rules.monitor import Monitor
from torch_normnets.constraints.weights.selection import Params, Per, Selection


class ParameterNormMonitor(RuleCallback):
    """Logs the norms of the selected weights, which shows what limit to choose. It changes nothing.

    It draws the norm of each group, the `global_norm` of all, and in TensorBoard a histogram of
    each tensor's unit norms.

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
