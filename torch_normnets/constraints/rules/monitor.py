"""Watches norms without limiting them."""

import math

from torch import Tensor

from torch_normnets import arguments
from torch_normnets.constraints.rules.base import Step, WeightRule, summary
from torch_normnets.constraints.weights.selection import Selection


class Monitor(WeightRule):
    def __init__(self, selection: Selection, p: float) -> None:
        super().__init__(selection)
        self.p = arguments.one_of("p", p, (1, 2, math.inf))
        self.norms: dict[str, Tensor] = {}
        """Those of the last curves, under each weight's name."""

    def after_step(self, step: Step) -> None:
        self.weights.of(step.optimizer)  # notices layers that were unfrozen

    def curves(self) -> dict[str, Tensor]:
        if (groups := self.groups()) is None:
            return {}
        norms = groups.norms(self.p)
        self.norms = groups.by_name(norms)
        return {**summary("norm", self.norms), "global_norm": norms.norm(self.p)}
