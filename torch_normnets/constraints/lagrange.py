"""A constraint on any quantity that training computes."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, distributed, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from torch_normnets import arguments
from torch_normnets.constraints.controller import Evidence
from torch_normnets.constraints.hooks import never_compiled, squared_gradient
from torch_normnets.constraints.multiplier import Multiplier, Rate

Limit = float | Sequence[float] | Tensor


class LagrangeConstraint(nn.Module):
    """Holds a quantity within a limit. Call it on the quantity, and add the result to the loss.

    The result is λ × violation. λ is not a parameter: the `DualAscent` callback moves it after each
    optimizer step, or you call `step()`. Each move uses the mean of the values seen since the last,
    over all ranks. Calls in eval mode or without gradients leave λ alone.

    Args:
        max_value: An upper limit. Give exactly one of this, `min_value` and `equals`.
        min_value: A lower limit.
        equals: A target. Its multiplier can have either sign.
        shape: The shape of the quantity, for several constraints at once. Limits broadcast to it.
            By default it is the shape of the limit.
        lr: `"auto"` finds the multiplier's scale itself. A number gives λ ← max(0, λ + lr·e).
        init: The first value of λ.
        damping: The weight ρ of the augmented Lagrangian, whose gradient is
            max(0, λ + ρe) ∇e. Zero gives the plain Lagrangian.
        proportional: With a number for `lr`, the proportional gain of νPI control.
        smoothing: Its ν, the weight of the past in the moving average of e.

    Example:
        >>> x = torch.zeros((), requires_grad=True)
        >>> optimizer = torch.optim.SGD([x], lr=0.1)
        >>> at_most_one = LagrangeConstraint(max_value=1.0)
        >>> for _ in range(400):
        ...     optimizer.zero_grad()
        ...     ((x - 3) ** 2 + at_most_one(x)).backward()
        ...     optimizer.step()
        ...     at_most_one.step()
        >>> round(x.item(), 2), round(at_most_one.multiplier.item(), 2)
        (1.0, 4.0)
    """

    def __init__(
        self,
        *,
        max_value: Limit | None = None,
        min_value: Limit | None = None,
        equals: Limit | None = None,
        shape: int | Sequence[int] | None = None,
        lr: Rate = "auto",
        init: float = 0.0,
        damping: float = 0.0,
        proportional: float = 0.0,
        smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        limits = {"max_value": max_value, "min_value": min_value, "equals": equals}
        given = [(kind, limit) for kind, limit in limits.items() if limit is not None]
        if len(given) != 1:
            raise ValueError(
                f"Give exactly one of max_value, min_value and equals, but got {len(given)}. "
                "For a range, make two constraints."
            )
        self.kind = given[0][0]
        self.limit = _limit(*given[0], shape)
        self.damping = arguments.non_negative("damping", damping)
        self.dual = Multiplier(
            self.limit.shape,
            lr=lr,
            init=init,
            proportional=proportional,
            smoothing=smoothing,
            signed=self.kind == "equals",
        )
        self.violation = torch.full_like(self.limit, torch.nan)
        """The mean violation at the last step: positive beyond the limit, or above the target."""
        self._total: Tensor | None = None
        self._has_stepper = False
        self._unheeded_steps = 0
        self._squared_gradient: Tensor | None = None
        self._dtype = torch.float32
        _watched().add(self)

    @property
    def multiplier(self) -> Tensor:
        """The current λ."""
        return self.dual.value.to(torch.promote_types(torch.get_default_dtype(), self._dtype))

    def forward(self, value: Tensor, *, measured: Tensor | float | None = None) -> Tensor:
        """The scalar to add to the loss.

        Args:
            value: The quantity, or a differentiable stand-in for it.
            measured: The true quantity, if `value` is a stand-in. It moves λ and needs no gradient.
        """
        soft = self._excess("value", value)
        true = soft.detach()
        if measured is not None:
            true = self._excess("measured", torch.as_tensor(measured, device=soft.device).detach())
        if self.training and torch.is_grad_enabled():
            self._record(true + 0 * soft.detach())

        weight = self.dual.value.to(soft.dtype)
        soft = soft.where(soft.isfinite(), 0)
        term = weight * soft
        if self.damping:
            # The true violation's value with the stand-in's gradient.
            error = true.nan_to_num(0, 0, 0) + (soft - soft.detach())
            active = error if self.kind == "equals" else error.maximum(-weight / self.damping)
            term = term + weight * (active - error) + self.damping / 2 * active**2
        return term.sum()

    @never_compiled
    def step(self) -> None:
        """Move λ by the values seen since the last step. Every rank must call it."""
        self._has_stepper = True
        self._step(True)

    def discard(self) -> None:
        """Forget the values seen since the last step, as when the optimizer skipped it."""
        self._total = self._squared_gradient = None

    def extra_repr(self) -> str:
        return f"{self.kind}={self.limit.tolist()}, lr={self.dual.lr!r}, damping={self.damping}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _watched().add(self)

    def _excess(self, name: str, value: Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, but got {type(value).__name__}.")
        if value.shape != self.limit.shape and not value.numel() == self.limit.numel() == 1:
            raise ValueError(
                f"This constraint has shape {list(self.limit.shape)}, but {name} has shape "
                f"{list(value.shape)}. Take the mean over the batch first, or pass shape=."
            )
        self.dual.move_to(value.device)
        self.limit = self.limit.to(self.dual.value)
        dtype = torch.promote_types(value.dtype, torch.float32)
        excess = value.to(dtype).reshape(self.limit.shape) - self.limit.to(dtype)
        return -excess if self.kind == "min_value" else excess

    def _record(self, excess: Tensor) -> None:
        if self._unheeded_steps >= 3 and not self._has_stepper:
            self._unheeded_steps = 0
            raise RuntimeError(
                "This LagrangeConstraint is in the loss, but nothing steps its multiplier, so it "
                "has no effect. Add DualAscent() to the Trainer's callbacks, or call its step() "
                "after optimizer.step(). To step it more rarely, call step() once at the start."
            )
        self._dtype = excess.dtype
        counted = torch.stack([excess, torch.ones_like(excess)]).to(self.limit)
        self._total = counted if self._total is None else self._total + counted

    def _wants_gradient(self) -> bool:
        return self.dual.lr == "auto" and self._total is not None and self._squared_gradient is None

    def _step(self, real: Tensor | bool) -> None:
        total, squares = self._total, self._squared_gradient
        self.discard()
        if distributed.is_available() and distributed.is_initialized():
            shared = self.dual.value.new_zeros(3, *self.limit.shape)
            if total is not None:  # otherwise other ranks may still have seen values
                shared[:2], shared[2] = total, 0 if squares is None else squares
            distributed.all_reduce(shared)
            total, squares = shared[:2], shared[2] / distributed.get_world_size()
        if total is not None:
            seen = (total[1] > 0) & real
            self.violation = (total[0] / total[1]).where(seen, self.violation.to(total))
            gradient = None if squares is None else squares.to(total).sqrt()
            evidence = Evidence(0.12 * self.limit.to(total).abs(), gradient=gradient)
            self.dual.update(self.violation, evidence, seen)


def observe_gradient(
    constraints: Iterable[LagrangeConstraint], optimizer: Optimizer, scale: Tensor | float = 1.0
) -> None:
    """Show the gradient's norm to each automatic constraint that has a value waiting."""
    waiting = [constraint for constraint in constraints if constraint._wants_gradient()]
    if waiting and (squares := squared_gradient(optimizer)) is not None:
        for constraint in waiting:
            constraint._squared_gradient = squares / scale**2


@functools.cache
def _watched() -> WeakSet[LagrangeConstraint]:
    """Constraints that hear of every optimizer's steps, since in a plain loop none is named."""
    constraints: WeakSet[LagrangeConstraint] = WeakSet()

    @never_compiled
    def after_step(optimizer: Optimizer, *_: object) -> None:
        in_use = [constraint for constraint in constraints if constraint._total is not None]
        observe_gradient(in_use, optimizer)
        for constraint in in_use:
            constraint._unheeded_steps += not constraint._has_stepper
            constraint.dual.shield_curvature(optimizer)

    register_optimizer_step_post_hook(after_step)
    return constraints


def _limit(name: str, value: Limit, shape: int | Sequence[int] | None) -> Tensor:
    limit = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    if not limit.isfinite().all():
        raise ValueError(f"{name} must be finite, but got {value!r}.")
    if shape is None:
        return limit.clone()
    sizes = [shape] if isinstance(shape, int) else shape
    size = [arguments.count("each entry of shape", entry) for entry in sizes]
    try:
        return limit.expand(size).clone()
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {list(limit.shape)}, which does not fit {size}."
        ) from None
