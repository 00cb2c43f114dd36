"""A limit on norms, held by Lagrange multipliers."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from torch_normnets.callbacks.base import summary
from torch_normnets.callbacks.spawn import Mailbox
from torch_normnets.callbacks.weights import WeightCallback
from torch_normnets.constraints.budget import Budget
from torch_normnets.constraints.multiplier import Rate
from torch_normnets.constraints.penalty import Penalty
from torch_normnets.constraints.selection import Params, Per, Selection
from torch_normnets.constraints.training import TrainedWeights


class NormBudget(WeightCallback):
    """Holds Ω = ‖w‖ₚ^power at or below `max_value`, with a penalty whose strength α tunes itself.

    While the weights are within the budget, α is 0 and training is unchanged bit for bit. The limit
    holds as training settles, not at every step; `MaxNorm` gives that. It logs the norms, the
    multipliers, the `violation` Ω − max_value and the share of groups `at_limit`.

    Args:
        max_value: The budget of each group.
        p: 1 or 2.
        power: 1 limits the norm, and 2 its square.
        params: See `Projection`, also for `per`, `dim` and `name`. Each group has its own α.
        lr: `"auto"` takes the scale of α from the gradients. A number gives the textbook rule
            α ← max(0, α + lr (Ω − max_value)), with Ω measured after each step.
    """

    edits_gradients = True

    def __init__(
        self,
        max_value: float,
        *,
        p: float = 2,
        power: float = 1,
        params: Params = None,
        per: Per = "global",
        dim: int | None = None,
        lr: Rate = "auto",
        name: str | None = None,
    ) -> None:
        super().__init__(Selection(type(self).__name__, params, per, dim), name)
        self._budget = Budget(max_value, Penalty(p, power), per, lr)
        self._mailbox = Mailbox()

    @property
    def max_value(self) -> float:
        return self._budget.max_value

    @property
    def multiplier(self) -> Tensor:
        """The current α: a scalar if `per="global"`, else one for each group, in order."""
        self._collect()
        value = self._budget.multiplier.value.to(self._budget.dtype, copy=True)
        return value[0] if self.selection.per == "global" else value

    @property
    def state_key(self) -> str:
        selection, penalty = self.selection, self._budget.penalty
        return self._generate_state_key(
            name=self.name,
            max_value=self.max_value,
            p=int(penalty.p),
            power=penalty.power,
            params=_stable(selection.params),
            per=selection.per,
            dim=selection.dim,
        )

    def state_dict(self) -> dict[str, Any]:
        self._collect()
        return self._budget.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._mailbox.collect()
        self._budget.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._collect()
        return self.__dict__

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._collect()
        super().setup(trainer, pl_module, stage)

    def follow(self, weights: TrainedWeights, trainer: Trainer) -> None:
        self._budget.attach(weights)

    def detach(self) -> None:
        super().detach()
        self._budget.detach()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.local_rank == 0:
            self._mailbox.send(self._budget.state_dict())

    def edit_gradients(self, optimizer: Optimizer, weighting: Tensor | float) -> None:
        self._budget.add_gradient(optimizer, weighting)

    def loss_term(self) -> Tensor | float:
        return self._budget.term()

    def after_step(self, optimizer: Optimizer) -> None:
        super().after_step(optimizer)
        self._budget.update(optimizer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._budget.cancel()
        super().on_train_batch_end(trainer, *args, **kwargs)

    def curves(self) -> dict[str, Tensor]:
        budget, groups = self._budget, self._budget.groups()
        if groups is None:
            return {}
        norms, multiplier = groups.norms(budget.penalty.p), budget.multiplier
        at_limit = groups.by_name((norms >= 0.99 * budget.radius).to(torch.float32))
        return {
            **summary("norm", groups.by_name(norms)),
            **summary("multiplier", groups.by_name(multiplier.value)),
            **summary("violation", groups.by_name(norms**budget.penalty.power - self.max_value)),
            **summary("at_limit", {name: x.mean() for name, x in at_limit.items()}),
            "skipped_updates": multiplier.state["skipped"].max(),
        }

    def _collect(self) -> None:
        if self.weights is None and (state := self._mailbox.collect()):
            self._budget.load_state_dict(state)


def _stable(params: Params) -> object:
    """A description that is the same in the next run, and tells most predicates apart."""
    if not callable(params):
        return params if params is None or isinstance(params, str) else list(params)
    code = getattr(params, "__code__", None)
    captured = [cell.cell_contents for cell in getattr(params, "__closure__", None) or ()]
    defaults = [*(getattr(params, "__defaults__", None) or ()), *getattr(params, "args", ())]
    literals = [*(code.co_consts if code else ()), *captured, *defaults]
    name = getattr(params, "__name__", type(params).__name__)
    return [name, *(literal for literal in literals if isinstance(literal, str))]
