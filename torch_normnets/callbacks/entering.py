"""Checkpoints that are saved while a budget is still bringing the weights in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_normnets.constraints.driver import Driver, restore
from torch_normnets.constraints.weights.sharding import gathered, local, local_part
from torch_normnets.constraints.weights.weight import Weight

_KEY = "torch_normnets_entering_weights"


class EnteringWeights:
    """The state dict gets weights that are inside. Those to resume from are saved beside it."""

    def __init__(self) -> None:
        self._hidden: dict[Weight, Tensor] = {}
        self._loaded: dict[str, Tensor] = {}

    @contextmanager
    def hidden(self, driver: Driver) -> Iterator[None]:
        """Within this, the model's weights are inside."""
        if any(rule.is_entering() for rule in driver.limits):
            self._hidden = driver.repair(keeps_originals=True, in_full=True)
        try:
            yield
        finally:
            restore(self._hidden.items())
            self._hidden = {}

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._hidden:
            checkpoint[_KEY] = {w.name: gathered(x).cpu() for w, x in self._hidden.items()}

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._loaded = checkpoint.get(_KEY, {})

    @torch.no_grad()
    def resume(self, driver: Driver) -> None:
        for weight in (weight for rule in driver.limits for weight in rule.weights.selected):
            if (saved := self._loaded.get(weight.name)) is not None:
                local(weight.tensor).copy_(local_part(saved, weight.tensor))
        self._loaded = {}
