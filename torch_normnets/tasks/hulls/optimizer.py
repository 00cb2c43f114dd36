"""The optimizer of `NormRegression`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Adam, Optimizer

from torch_normnets.norms.gain import is_gain
from torch_normnets.tasks.hulls.whitening import Basis

_LOSS_GAIN = 1e8
"""torch's L-BFGS has absolute thresholds, and would stop learning curvature at small losses."""


class _Bases(NamedTuple):
    basis: Basis
    inverse: Basis


class AdamThenLBFGS(Optimizer):
    """Adam with a cosine schedule for `adam_steps`, then L-BFGS.

    Both work on shadow copies V. A parameter that has a basis is V @ basis, which
    whitens its inputs without changing the model that callbacks and checkpoints see. The basis has
    the scale of the labels, so a head's gain is left alone.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        trained = [p for p in parameters if p.requires_grad and not is_gain(p)]
        super().__init__(trained, {"lr": lr, "steps_taken": 0})
        self._parameters: list[Tensor] = self.param_groups[0]["params"]
        self._shadows = [p.detach().clone() for p in self._parameters]
        self._adam = Adam(self._shadows, lr, betas=(0.9, 0.99), foreach=True)
        self._lbfgs = LBFGS(
            self._shadows,
            max_iter=5,
            max_eval=25,
            history_size=20,
            tolerance_grad=0,
            tolerance_change=0,
            line_search_fn="strong_wolfe",
        )
        self.adam_steps = 0
        self.stalls = 0
        """How many L-BFGS steps in a row have gained almost nothing."""
        self._bases: dict[Tensor, _Bases] = {}

    @property
    def is_polishing(self) -> bool:
        return self.param_groups[0]["steps_taken"] >= self.adam_steps

    def set_basis(self, parameter: Tensor, basis: Basis) -> None:
        self._bases[parameter] = _Bases(basis.to(parameter), basis.inverse().to(parameter))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        group = self.param_groups[0]
        for parameter, shadow in zip(self._parameters, self._shadows, strict=True):
            known = self._bases.get(parameter)  # read each time, as a callback may have projected
            shadow.copy_(parameter @ known.inverse if known else parameter)
        loss: Any
        if self.is_polishing and closure is not None:
            loss = self._polish(closure)
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
            progress = min(1.0, group["steps_taken"] / max(1, self.adam_steps))
            self._adam.param_groups[0]["lr"] = group["lr"] * (1 + math.cos(math.pi * progress)) / 2
            self._pull_gradients(1.0)
            self._adam.step()
            self._push()
        group["steps_taken"] += 1
        return loss

    def state_dict(self) -> dict[str, Any]:
        inner = {"adam": self._adam.state_dict(), "lbfgs": self._lbfgs.state_dict()}
        return super().state_dict() | inner

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._adam.load_state_dict(state_dict["adam"])
        self._lbfgs.load_state_dict(state_dict["lbfgs"])

    def _polish(self, closure: Callable[[], Any]) -> Tensor:
        """One L-BFGS step. It ends at the best point seen, since kinks can mislead its search."""
        seen: list[tuple[float, list[Tensor]]] = []

        def evaluate() -> float:
            if seen:
                self._push()
            loss = closure().item()
            self._pull_gradients(_LOSS_GAIN)
            seen.append((loss, [p.detach().clone() for p in self._parameters]))
            return _LOSS_GAIN * loss

        self._lbfgs.step(evaluate)
        best, values = min(seen, key=lambda point: point[0])
        for parameter, value in zip(self._parameters, values, strict=True):
            parameter.copy_(value)
        self.stalls = 0 if best < (1 - 1e-4) * seen[0][0] else self.stalls + 1
        if self.stalls:
            self._lbfgs.state.clear()
        return torch.tensor(best)

    @torch.no_grad()
    def _pull_gradients(self, gain: float) -> None:
        for parameter, shadow in zip(self._parameters, self._shadows, strict=True):
            grad, known = parameter.grad, self._bases.get(parameter)
            if grad is not None and known:
                grad = grad @ known.basis.transposed()
            shadow.grad = None if grad is None else gain * grad

    @torch.no_grad()
    def _push(self) -> None:
        for parameter, shadow in zip(self._parameters, self._shadows, strict=True):
            known = self._bases.get(parameter)
            parameter.copy_(shadow @ known.basis if known else shadow)
