"""Checkpoints that meet the constraints come first."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from torch_normnets.callbacks.adapter import adapter_of


class FeasibleCheckpoint(ModelCheckpoint):
    """A `ModelCheckpoint` that ranks any checkpoint that meets every constraint above all others.

    The best validation loss is usually from before the constraints took hold. It takes the same
    arguments, and within each of the two ranks `monitor` decides, or else the latest wins. A
    `LagrangeConstraint` is judged by its mean in the last validation if that called it, and else by
    `satisfied`, as a `NormBudget` is.
    """

    infeasible: frozenset[str] = frozenset()
    """The paths of the kept checkpoints that break a constraint."""
    _is_ranking = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if not (adapter := adapter_of(trainer)) or not adapter.driver.rules:
            raise ValueError(
                "FeasibleCheckpoint found no constraint to judge by. Add DualAscent() or a "
                "NormBudget to the callbacks, or use ModelCheckpoint."
            )

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.best_model_path in self.infeasible:
            rank_zero_warn(f"No checkpoint met every constraint, nor does {self.best_model_path}.")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"infeasible": sorted(self.infeasible)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.infeasible = frozenset(state_dict["infeasible"])

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        is_full = current is not None and len(self.best_k_models) == self.save_top_k
        if is_full and self._is_feasible == (self.kth_best_model_path in self.infeasible):
            return self._is_feasible
        return super().check_monitor_top_k(trainer, current)

    @torch.no_grad()
    def _save_topk_checkpoint(
        self, trainer: Trainer, monitor_candidates: dict[str, Tensor]
    ) -> None:
        adapter = adapter_of(trainer)
        answers = [rule.is_feasible() for rule in adapter.driver.rules] if adapter else []
        self._is_feasible = trainer.strategy.reduce_boolean_decision(all(answers))
        best = self.best_model_path
        self._outranked_by = best if best not in self.infeasible and not self._is_feasible else ""
        if not (self.monitor is None and self.save_top_k == 1 and self._outranked_by):
            self._is_ranking = True
            super()._save_topk_checkpoint(trainer, monitor_candidates)
        self._is_ranking = False

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        """Lightning has just ranked by score alone, and this state is about to be saved."""
        if self._is_ranking:
            self.infeasible = (
                self.infeasible - {filepath} if self._is_feasible else self.infeasible | {filepath}
            )
            scores, sign = self.best_k_models, 1 if self.mode == "min" else -1
            ranked = sorted(
                scores, key=lambda path: (path in self.infeasible, sign * scores[path].item())
            )
            if ranked:
                self.best_model_path, self.best_model_score = ranked[0], scores[ranked[0]]
                self.kth_best_model_path, self.kth_value = ranked[-1], scores[ranked[-1]]
            else:
                self.best_model_path = self._outranked_by or filepath
            self.infeasible &= {*ranked, self.best_model_path}
        super()._save_checkpoint(trainer, filepath)
