"""A Lagrange multiplier and the rules that move it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from torch_normnets import arguments
from torch_normnets.constraints.arrays import as_array, as_tensor, at_least, lerp, library, where
from torch_normnets.constraints.controller import AUTOMATIC_STATE, Evidence, automatic_step
from torch_normnets.constraints.precision import widest

Rate = float | Literal["auto"]


class Multiplier(nn.Module):
    """A tensor of multipliers, each moved by its own violation e.

    With a number for `lr` the rule is νPI (Sohrabi et al., 2024), which for `proportional=0` is the
    textbook rule: ξ ← νξ + (1 − ν)e, and λ ← max(0, λ + lr·e + proportional·Δξ).

    The state is in the state dict, but is not made of buffers. Those would be cast to half
    precision, averaged by EMA and overwritten by DDP.
    """

    def __init__(
        self,
        shape: Sequence[int],
        *,
        lr: Rate,
        init: float = 0.0,
        proportional: float = 0.0,
        smoothing: float = 0.0,
        signed: bool = False,
    ) -> None:
        super().__init__()
        self.lr: Rate = "auto" if lr == "auto" else arguments.positive('lr, unless "auto",', lr)
        self.proportional = arguments.non_negative("proportional", proportional)
        self.smoothing = arguments.non_negative("smoothing", smoothing)
        if smoothing >= 1:
            raise ValueError(f"smoothing must be below 1, but got {smoothing}.")
        if lr == "auto" and (proportional or smoothing):
            raise ValueError(
                'lr="auto" sets its own gains. Give lr a number to use proportional or smoothing.'
            )
        self.signed = signed
        self.init = (arguments.finite if signed else arguments.non_negative)("init", init)
        self.state = self.fresh_state(shape, torch.device("cpu"))

    def fresh_state(self, shape: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        initial = {"value": self.init, "error": 0.0, "skipped": 0.0, **AUTOMATIC_STATE}
        initial["integral"] = self.init
        return {
            name: torch.full(tuple(shape), value, dtype=widest(device), device=device)
            for name, value in initial.items()
        }

    def __getattr__(self, name: str) -> Any:
        # Distributed checkpoints look up each key of a state dict as an attribute.
        state = self.__dict__.get("state", {})
        return state[name] if name in state else super().__getattr__(name)

    @property
    def value(self) -> Tensor:
        return self.state["value"]

    def move_to(self, device: torch.device) -> None:
        if self.value.device != device:
            self.state = {name: x.to(device, widest(device)) for name, x in self.state.items()}

    @np.errstate(all="ignore")
    def update(self, violation: Tensor, evidence: Evidence, asked: Tensor | bool = True) -> None:
        """Step the multipliers that are `asked`. A step that is not finite counts as skipped."""
        self.move_to(violation.device)
        old = {name: as_array(x) for name, x in self.state.items()}
        error, asked = as_array(violation.detach().to(self.value.dtype)), as_array(asked)
        if self.lr == "auto":
            known = Evidence(*map(as_array, vars(evidence).values()))
            new = automatic_step(old, error, known, self.signed)
        else:
            smoothed = lerp(error, old["error"], self.smoothing)
            change = self.lr * error + self.proportional * (smoothed - old["error"])
            new = {"value": old["value"] + change, "error": smoothed}
        if not self.signed:
            new["value"] = at_least(new["value"], 0)

        # Never in place: the old value may be in a graph, or in memory shared with other ranks.
        xp = library(error)
        proposed, current = (xp.stack([state[name] for name in new]) for state in (new, old))
        finite = xp.isfinite(proposed.sum(0) + error)
        kept = as_tensor(where(finite & asked, proposed, current))
        skipped = as_tensor(old["skipped"] + (~finite & asked))
        self.state = self.state | dict(zip(new, kept.unbind(), strict=True)) | {"skipped": skipped}

    def shield_curvature(self, optimizer: Optimizer) -> None:
        """Keep L-BFGS from reading the automatic rule's next move as curvature, which stalls it."""
        if isinstance(optimizer, LBFGS) and self.lr == "auto" and self.value.any():
            group = optimizer.param_groups[0]
            if group["max_iter"] > 1:  # else it has no other source of curvature
                optimizer.state[group["params"][0]]["t"] = 0.0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Multiplier":
        device = fn(torch.empty(0, device=self.value.device)).device
        if device.type != "meta":
            self.move_to(device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + name: x.clone() for name, x in self.state.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        found = migrated({name: state_dict.get(prefix + name) for name in self.state})
        for name, current in self.state.items():
            saved = found[name]
            if saved is None:
                missing_keys.append(prefix + name)
            elif saved.shape != current.shape:
                error_msgs.append(f"{prefix}{name} has shape {saved.shape}, not {current.shape}.")
            else:
                self.state[name] = saved.to(current, copy=True)


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """A multiplier's saved state, with the entries that older checkpoints lack."""
    if state.get("effort") is None and state["value"] is not None:
        return state | {"effort": torch.zeros_like(state["value"])}
    return state
