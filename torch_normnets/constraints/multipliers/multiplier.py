"""Keeps the state of some multipliers, and applies a rule to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.constraints.multipliers import stored
from torch_normnets.constraints.multipliers.state import State, init
from torch_normnets.constraints.multipliers.textbook import Gains
from torch_normnets.constraints.weights.precision import widened

Rate = float | Literal["auto"]


def gains_for(lr: Rate, proportional: float = 0.0, smoothing: float = 0.0) -> Gains | None:
    """None stands for the automatic rule."""
    arguments.non_negative("proportional", proportional)
    if arguments.non_negative("smoothing", smoothing) >= 1:
        raise ValueError(f"smoothing must be below 1, but got {smoothing}.")
    if lr != "auto":
        return Gains(arguments.positive('lr, unless "auto",', lr), proportional, smoothing)
    if proportional or smoothing:
        raise ValueError(
            'lr="auto" sets its own gains. Give lr a number to use proportional or smoothing.'
        )
    return None


@torch.inference_mode(False)
def lasting(x: Tensor, device: torch.device) -> Tensor:
    """A wide copy that is only ever changed in place, so that CUDA graphs can hold on to it."""
    x = widened(x, device).clone()
    if x.is_cuda:
        from torch._dynamo import mark_static_address

        mark_static_address(x, guard=False)
    return x


class Multiplier(nn.Module):
    """The state is in the state dict, but is not made of buffers.

    Those would be cast to half precision, averaged by EMA and overwritten by DDP.
    """

    def __init__(self, shape: Sequence[int], first: float) -> None:
        super().__init__()
        self._buffers = _AnswersForState()
        self.steps = 0
        self.is_handed_over = False
        """Whether it holds a loaded state that the automatic rule has not worked on."""
        self._arrived: dict[str, Tensor] = {}
        value = torch.full(tuple(shape), first, dtype=torch.float64, device="cpu")
        self._keep(torch.stack([*init(value), torch.zeros_like(value)]), value.device)

    def move_to(self, device: torch.device) -> None:
        if self.table.device != device:
            self._keep(self.table, device)

    def update(
        self, rule: Callable[[State], State], absent: Tensor, real: Tensor | bool, at: Tensor | None
    ) -> None:
        """Apply `rule` to all entries, or to those `at` some indices, but the `absent` ones."""
        if self._arrived:
            raise RuntimeError(f"The loaded multiplier lacks {stored.missing(self._arrived)}.")
        table = self.table if at is None else self.table[:, at]
        *fields, skipped = (*self.state, self._skipped) if at is None else table.unbind()
        skipped.add_(absent if real is True else absent & real)
        new = torch.stack([*rule(State(*fields)), skipped])
        torch.where(absent if real is True else absent | ~real, table, new, out=table)
        if at is not None:
            self.table[:, at] = table
        vars(self)["steps"] += 1  # `Module.__setattr__` is slow

    def load(self, saved: Mapping[str, Tensor]) -> None:
        on_host = {key: x.detach().cpu().double() for key, x in saved.items()}
        state, skipped, self.steps = stored.restored(on_host)
        self._keep(torch.stack([*state, skipped]), self.table.device)
        self._arrived, self.is_handed_over = {}, not state.band.any()

    def _keep(self, table: Tensor, device: torch.device) -> None:
        self.table = lasting(table, device)
        with torch.inference_mode(False):
            *fields, self._skipped = self.table.unbind()
        self.state = State(*fields)

    def _stored(self) -> dict[str, Tensor]:
        return stored.stored(self.state, self._skipped, self.steps)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._keep(self.table, self.table.device)  # spawned ranks would share its memory

    def __getattr__(self, name: str) -> Any:
        # Distributed checkpoints and Hugging Face look up each key of a state dict as an attribute.
        return self._stored()[name] if name in stored.KEYS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in stored.KEYS:
            super().__setattr__(name, value)
        elif getattr(value, "_is_hf_initialized", False):  # for a missing key it assigns garbage
            self._arrived[name] = value
            if len(self._arrived) == len(stored.KEYS):
                self.load(self._arrived)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Multiplier":
        device = fn(torch.empty(0, device=self.table.device)).device
        if device.type != "meta":
            self.move_to(device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        destination.update({prefix + key: x for key, x in self._stored().items()})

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
        saved = {key: state_dict[prefix + key] for key in stored.KEYS if prefix + key in state_dict}
        if not saved:  # these weights were saved before the constraint was added
            return
        lacking, shape, known = stored.missing(saved), self.table.shape[1:], len(error_msgs)
        missing_keys += [prefix + key for key in lacking]
        for key, x in saved.items():
            if x.shape != shape:
                error_msgs.append(f"{prefix}{key} has shape {x.shape}, not {shape}.")
            elif x.numel() and not math.isfinite(x.abs().max()):
                error_msgs.append(f"{prefix}{key} is not finite.")
        if not lacking and len(error_msgs) == known:
            self.load(saved)


class _AnswersForState(dict[str, Tensor | None]):
    """Lists no buffer, but lets `get_buffer` find each key, as Hugging Face's loader needs."""

    def __contains__(self, name: object) -> bool:
        return name in stored.KEYS
