"""The base of callbacks that hand a rule to the driver."""

from collections.abc import Sequence

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from torch_normnets.callbacks.adapter import Carrier, install
from torch_normnets.constraints import Handle
from torch_normnets.constraints.hooks import refuse_flat_shards
from torch_normnets.constraints.rules.base import Rule


class RuleCallback(Carrier):
    def __init__(self, rule: Rule, name: str | None) -> None:
        self.rule, self.name = rule, name
        self._handle: Handle | None = None

    def attach(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        steps: int | None = None,
    ) -> Handle:
        """Act on each step of `optimizer` in a plain loop, with no Trainer.

        Args:
            model: It is not changed: it gets no hooks, attributes or state-dict keys.
            optimizer: One, or a list.
            steps: The length of the run, if known. Multipliers and budgets pace themselves by it.
        """
        self._refuse_if_attached()
        self._handle = Handle(self.rule, model, optimizer, steps)
        return self._handle

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_flat_shards(type(self).__name__, trainer.strategy)
            self._refuse_if_attached()
        install(trainer)

    def _refuse_if_attached(self) -> None:
        if self._handle and self._handle.is_attached:
            raise RuntimeError(
                f"This {type(self).__name__} is attached already. Call remove() on its handle "
                "first, or make another. For several optimizers, pass them in one list."
            )
