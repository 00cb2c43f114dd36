"""Watches norms without limiting them."""

import math

from lightning.pytorch import Trainer
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.callbacks.base import logged_step, summary, tensorboards
from torch_normnets.callbacks.weights import WeightCallback
from torch_normnets.constraints.groups import Groups
from torch_normnets.constraints.selection import Params, Per, Selection


class ParameterNormMonitor(WeightCallback):
    """Logs the norms of the selected weights, which shows what limit to choose. It changes nothing.

    It draws the norm of each group, the `global_norm` of all, and in TensorBoard a histogram of
    each tensor's unit norms.

    Args:
        p: 1, 2 or inf.
        params: See `Projection`, also for `per`, `dim` and `name`.
    """

    def __init__(
        self,
        *,
        p: float = 2,
        params: Params = None,
        per: Per = "unit",
        dim: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(Selection(type(self).__name__, params, per, dim), name)
        self.p = arguments.one_of("p", p, (1, 2, math.inf))
        self._norms: dict[str, Tensor] = {}

    def curves(self) -> dict[str, Tensor]:
        shown = self.weights.scope() if self.weights else []
        if not shown:
            return {}
        groups = Groups(shown, self.selection.per)
        norms = groups.norms(self.p)
        self._norms = groups.by_name(norms)
        return {**summary("norm", self._norms), "global_norm": norms.norm(self.p)}

    def draw(self, trainer: Trainer) -> None:
        super().draw(trainer)
        norms, self._norms = self._norms, {}
        for writer in tensorboards(trainer):
            for name, values in norms.items():
                if values.numel() > 1 and values.isfinite().all():
                    tag = f"{self._prefix}/unit_norms/{name}"
                    writer.add_histogram(tag, values, logged_step(trainer), bins="sqrt")
