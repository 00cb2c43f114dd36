"""Watches norms without limiting them."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_normnets import arguments
from torch_normnets.constraints.rules.base import Clock, Step, WeightRule, summary
from torch_normnets.constraints.weights.selection import Selection


class Monitor(WeightRule):
    def __init__(self, selection: Selection, p: float) -> None:
        super().__init__(selection)
        self.p = arguments.one_of("p", p, (1, 2, math.inf))
        self.norms: dict[str, Tensor] = {}
        """Those of the last curves, under each weight's name."""
        self.first: dict[str, Tensor] = {}
        """The same before the first step that trained the weight."""
        self._model: weakref.ref[nn.Module] | None = None
        self._scope: Sequence[object] = ()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        super().begin(model, optimizers, clock)
        if self._model is not None and self._model() is not model:
            self.first = {}
        self._model = weakref.ref(model)

    def start(self) -> None:
        self._record()

    def end(self) -> None:
        super().end()
        self._scope = ()

    def edit_gradients(self, step: Step) -> None:
        self.weights.of(step.optimizer)  # notices layers that were unfrozen
        if self.weights.scope is not self._scope:
            self._record()

    def curves(self) -> dict[str, Tensor]:
        if (groups := self.groups()) is None:
            return {}
        norms = groups.norms(self.p)
        self.norms = groups.by_name(norms)
        return {**summary("norm", self.norms), "global_norm": norms.norm(self.p)}

    @torch.no_grad()
    def growth(self) -> dict[str, tuple[Tensor, Tensor]]:
        """The first and the current norm of each group, by weight. Every rank must call it."""
        now = self.first_norms(self.weights.scope) if self.weights.scope else {}
        return {name: (self.first[name], x.cpu()) for name, x in now.items() if name in self.first}

    def state_dict(self) -> dict[str, Any]:
        return {"first_norms": dict(self.first)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first, self._model = dict(state.get("first_norms", {})), None

    def _record(self) -> None:
        self._scope = scope = self.weights.scope
        if scope and not scope[0].tensor.is_meta:
            for weight in scope:
                if len(self.first.get(weight.name, ())) == weight.blocks < weight.pieces:
                    pooled = self.first[weight.name]
                    self.first[weight.name] = weight.shared_among_experts(pooled, self.p)
            for name, now in self.first_norms(scope).items():
                if name not in self.first or self.first[name].shape != now.shape:
                    self.first[name] = now.to("cpu", copy=True)
