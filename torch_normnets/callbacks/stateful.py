"""The base of callbacks on weights, whose rules may have a state to put in checkpoints."""

import re
from typing import Any, Generic, TypeVar

from lightning.pytorch import LightningModule, Trainer

from torch_normnets.callbacks.base import RuleCallback
from torch_normnets.callbacks.spawn import Mailbox
from torch_normnets.constraints.rules.base import WeightRule
from torch_normnets.constraints.weights.selection import Params

R = TypeVar("R", bound=WeightRule)


class StatefulCallback(RuleCallback, Generic[R]):
    rule: R
    _always_has_state = False

    def __init__(self, rule: R, name: str | None, limit: object, **settings: object) -> None:
        """A checkpoint's state is found by the first `limit`, the `settings` and the selection."""
        super().__init__(rule, name)
        chosen = rule.selection
        settings |= {"params": _stable(chosen.params), "per": chosen.per, "dim": chosen.dim}
        if chosen.is_anchored or chosen.blocks > 1:
            settings |= {key: getattr(chosen, key) for key in ("relative", "center", "blocks")}
        limit = limit if isinstance(limit, float) else repr(limit).replace(",", ";")
        self._key = self._generate_state_key(name=name, max_value=limit, **settings)
        self._has_state = self._always_has_state or chosen.is_anchored
        self._mailbox = Mailbox()

    @property
    def state_key(self) -> str:
        # Lightning refuses two callbacks with one key, even if they save nothing.
        return self._key if self._has_state else f"{self._key} at {id(self)}"

    def state_dict(self) -> dict[str, Any]:
        return self._collected().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._collected().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self._collected()
        return self.__dict__

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._collected()
        super().setup(trainer, pl_module, stage)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Carry on from the state of a callback that differed only in its limit."""
        saved = checkpoint.get("callbacks", {})
        claimed = {callback.state_key for callback in trainer.callbacks}  # type: ignore[attr-defined]
        kin = [k for k in saved.keys() - claimed if _without_limit(k) == _without_limit(self._key)]
        if self._key not in saved and len(kin) == 1:
            saved[self._key] = saved.pop(kin[0])

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_state:
            self._mailbox.send(self.rule.state_dict, is_sender=trainer.local_rank == 0)

    def _collected(self) -> R:
        if state := self._mailbox.collect():
            self.rule.load_state_dict(state)
        return self.rule


def _without_limit(key: object) -> str:
    return re.sub(r"'max_value': [^,]*", "", str(key))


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
