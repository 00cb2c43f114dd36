"""A constraint on any quantity that training computes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, distributed, nn

from torch_normnets import arguments
from torch_normnets.constraints import graph
from torch_normnets.constraints.hooks import never_compiled, shield_curvature
from torch_normnets.constraints.multipliers import automatic, textbook
from torch_normnets.constraints.multipliers.multiplier import Multiplier, Rate, gains_for
from torch_normnets.constraints.multipliers.state import is_met
from torch_normnets.constraints.multipliers.tally import Call, Tally
from torch_normnets.constraints.weights.precision import widened
from torch_normnets.constraints.weights.sharding import is_distributed

Limit = float | Sequence[float] | Tensor

_STEPS_THAT_READ_THE_LOSS = (0, 16, 64)
_UNKNOWN_LOSS, _UNKNOWN_PATIENCE, _MOST_PATIENCE = 0.1, 15, 5000
_DEADLINE = 0.6
"""The share of a run by which the limit should be met."""
_MANY_ENTRIES = 32
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def _limit_property(kind: str) -> Any:
    def get(self: "LagrangeConstraint") -> float | Tensor | None:
        if kind != self.kind:
            return None
        return self.limit.clone() if self.limit.ndim else self.limit.item()

    return property(get, lambda self, limit: self._assign(kind, limit))


class LagrangeConstraint(nn.Module):
    """Holds a quantity within a limit. Call it on the quantity, and add the result to the loss.

    The result is λ × violation. λ is not a parameter: the `DualAscent` callback moves it after each
    optimizer step, or you call `step()`. Each move uses the mean of the values trained on since the
    last, over all ranks. The limit can be assigned, as in `constraint.max_value = 0.1`.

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

    max_value, min_value, equals = map(_limit_property, ("max_value", "min_value", "equals"))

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
        self.gains = gains_for(lr, proportional, smoothing)
        check = arguments.finite if self.kind == "equals" else arguments.non_negative
        self.dual = Multiplier(self.limit.shape, check("init", init))
        self.trained, self.validated = Tally(self.limit.shape), Tally(self.limit.shape)
        self.stage: Literal["training", "validation"] | None = None
        """What a Trainer is doing, if one says."""
        self.watch: graph.StepWatch | None = graph.StepWatch()
        """None once something steps it."""
        self._surroundings = graph.Surroundings()
        self._bound = self.limit.float()
        self._assign(self.kind, self.limit)

    @property
    def multiplier(self) -> Tensor:
        """The current λ."""
        dtype = torch.promote_types(torch.get_default_dtype(), self._bound.dtype)
        return self.dual.state.value.to(dtype, copy=True)

    @property
    def violation(self) -> Tensor:
        """The mean violation at the last step: positive beyond the limit, or above the target."""
        return self.dual.state.last.clone()

    @property
    def satisfied(self) -> bool:
        """Whether the mean of about the last 100 steps is within the limit, for every entry.

        It allows three standard errors of the noise, and 1% of the limit.
        """
        seen = self.dual.state.novelty < 1
        return bool(seen.any() and self.is_met()[seen].all())

    def is_met(self, mean: Tensor | None = None) -> Tensor:
        limit = widened(self.limit, self.dual.table.device)
        return is_met(self.dual.state, limit, self.kind == "equals", mean)

    def forward(
        self,
        value: Tensor,
        *,
        measured: Tensor | float | None = None,
        weight: Tensor | float | None = None,
        index: Tensor | Sequence[int] | None = None,
    ) -> Tensor:
        """The scalar to add to the loss. An entry that is not finite is absent from this call.

        Args:
            value: The quantity, or a differentiable stand-in for it.
            measured: The true quantity, if `value` is a stand-in. It moves λ and needs no gradient.
            weight: How many samples each entry stands on. λ moves by the weighted mean over batches
                and ranks. An entry of weight 0 is absent.
            index: The entries, along the first axis of `shape`, that `value` holds.
        """
        if not isinstance(value, Tensor):
            raise TypeError(f"value must be a tensor, but got {type(value).__name__}.")
        self._move_to(value.device, value.dtype if value.dtype == torch.float64 else torch.float32)
        at = None if index is None else self._checked_index(index)
        bound, strength = (x if at is None else x[at] for x in (self._bound, self.dual.state.value))
        soft = self._excess("value", value, bound)
        true = soft.detach()
        if measured is not None:
            true = self._excess("measured", _beside(soft, measured), bound).add(true, alpha=0)
        finite = true.nan_to_num(0, 0, 0)
        absent = finite != true
        if weight is not None:
            weight = self._checked_weight(_beside(soft, weight), soft.shape)
            absent = absent | ~(weight > 0)
        soft, strength = soft.masked_fill(absent, 0), strength.to(soft.dtype, copy=True)
        term = strength * soft
        if self.damping:
            # The true violation's value with the stand-in's gradient.
            error = finite.masked_fill(absent, 0) + (soft - soft.detach())
            active = error if self.kind == "equals" else error.maximum(-strength / self.damping)
            term = term + strength * (active - error) + self.damping / 2 * active**2
        term = term.sum() if term.ndim else term
        self._record(Call(finite, absent, weight, at), value, term)
        return term

    @never_compiled
    def step(
        self, loss: Tensor | float | None = None, *, progress: tuple[int, int] | None = None
    ) -> None:
        """Move λ by the values seen since the last step. Every rank must call it.

        Args:
            loss: This step's loss, from which the automatic rule guesses the scale of λ. Without
                it, the guess comes from the gradients.
            progress: The steps done and the steps in all. The rule then takes its time where
                haste would harm the model, as when pruning to a density.
        """
        vars(self)["watch"], around = None, self._surroundings  # `Module.__setattr__` is slow
        self.advance(around.loss_size if loss is None else lambda: loss, progress, True)
        if around.line_search and self.is_adapting():
            shield_curvature(around.line_search)

    def is_adapting(self) -> bool:
        return not self.gains and bool(self.dual.state.value.any())

    def discard(self) -> None:
        """Forget the values seen since the last step, as when the optimizer skipped it."""
        self.trained.rewind()

    def advance(
        self,
        loss: Callable[[], Tensor | float | None],
        progress: tuple[int, int] | None,
        real: Tensor | bool,
    ) -> None:
        """`step`, unless it is not `real`. The loss is asked for only when it is needed."""
        with torch.inference_mode():  # which makes each small operation cheaper
            if (call := self.trained.take()) is not None:
                self._advance(call, loss, progress, real)

    def _advance(
        self,
        call: Call,
        loss: Callable[[], Tensor | float | None],
        progress: tuple[int, int] | None,
        real: Tensor | bool,
    ) -> None:
        signed, steps, entries = self.kind == "equals", self.dual.steps, self.limit.numel()
        if self.gains:
            rule = partial(textbook.update, violation=call.excess, gains=self.gains, signed=signed)
        else:
            if self.dual.is_handed_over:
                steps, self.dual.steps, self.dual.is_handed_over = 0, 0, False
            patience = (
                min(_DEADLINE * progress[1] - progress[0], _MOST_PATIENCE)
                if progress
                else _UNKNOWN_PATIENCE
            )
            if steps in _STEPS_THAT_READ_THE_LOSS:
                self._guess(loss(), call)
            # No period that an entry may come with is in step with the golden ratio.
            turn = int(steps * _GOLDEN_RATIO % 1 * automatic.TURNS)
            share = (~call.absent).sum() / entries if entries > _MANY_ENTRIES else None
            context = automatic.Context(signed, self._size, steps, patience, turn, share)
            rule = partial(automatic.update, violation=call.excess, context=context)
        self.dual.update(rule, call.absent, real, call.rows)
        self._surroundings.weights = []

    def extra_repr(self) -> str:
        limit = (
            self.limit.tolist() if self.limit.numel() <= 16 else f"{list(self.limit.shape)} entries"
        )
        lr = self.gains.lr if self.gains else "auto"
        return f"{self.kind}={limit}, lr={lr!r}, damping={self.damping}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LagrangeConstraint":
        super()._apply(fn, recurse)
        self._move_to(self.dual.table.device, self._bound.dtype)
        return self

    def _move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        if self._bound.device != device or self._bound.dtype != dtype:
            for part in (self.dual, self.trained, self.validated):
                part.move_to(device)
            self._bound = self.limit.to(dtype).to(device)

    def _assign(self, kind: str, value: Limit) -> None:
        if kind != self.kind:
            raise ValueError(f"This constraint was made with {self.kind}=, so assign to that.")
        old, self.limit = self.limit, _limit(kind, value, self.limit.shape)
        self._bound = self.limit.to(self._bound.dtype).to(self._bound.device)
        self._size = 2.0 ** round(math.log2(self.limit.abs().max().item() or 1))
        if self.dual.steps:  # the means are of the violation, so they shift with the limit
            shift = widened(old - self.limit, self.dual.table.device)
            for mean in (self.dual.state.slow, self.dual.state.recent, self.dual.state.last):
                mean.add_(shift, alpha=-1 if kind == "min_value" else 1)

    def _excess(self, name: str, value: Tensor, bound: Tensor) -> Tensor:
        if value.shape != bound.shape:
            if not value.numel() == bound.numel() == 1:
                raise ValueError(
                    f"This constraint needs shape {list(bound.shape)}, but {name} has shape "
                    f"{list(value.shape)}. Take the mean over the batch first, or pass shape= to "
                    "the constructor, and index= for a part of it."
                )
            value = value.reshape(bound.shape)
        value = value.to(bound.dtype)
        return bound - value if self.kind == "min_value" else value - bound

    def _checked_index(self, index: Tensor | Sequence[int]) -> Tensor:
        index = torch.as_tensor(index)
        if self.limit.ndim == 0:
            raise ValueError("index= picks entries of a vector. Pass shape= to the constructor.")
        if index.ndim != 1 or index.is_floating_point() or index.dtype == torch.bool:
            raise ValueError(
                f"index must be a list of integers, not {index.dtype} {[*index.shape]}."
            )
        if _is_readable(index) and ((index < 0) | (index >= len(self.limit))).any():
            raise ValueError(f"index must be from 0 to {len(self.limit) - 1}, as shape= says.")
        return index.to(self._bound.device, torch.long, copy=True)

    def _checked_weight(self, weight: Tensor, shape: torch.Size) -> Tensor:
        if weight.numel() != 1 and weight.shape != shape:
            raise ValueError(f"weight has shape {[*weight.shape]}, but the value {[*shape]}.")
        if _is_readable(weight) and ((weight < 0) | weight.isinf()).any():
            raise ValueError("weight counts samples, so it cannot be negative or infinite.")
        return weight.reshape(shape if weight.numel() != 1 else ()).expand(shape).clone()

    def _record(self, call: Call, value: Tensor, term: Tensor) -> None:
        is_eager = not torch.compiler.is_compiling()
        if self.stage == "validation":
            self.validated.add(call)
            return
        if not torch.is_grad_enabled():
            return
        if is_eager and value.grad_fn and (not value.is_cpu or call.absent.any()):
            graph.keep_zero_gradients(value)
        if is_eager and not self.stage and self.dual.steps in _STEPS_THAT_READ_THE_LOSS:
            self._surroundings.look(value)
        if self.training or self.stage == "training":
            self.trained.add(call)
        elif is_eager and term.requires_grad:  # in eval mode, only a backward pass can tell
            term.register_hook(lambda _: self.trained.add(call))
        if self.watch and is_eager and (self.training or self.trained):
            self.watch.check(value)
        elif self.watch and call.weight is None:  # compiled code can only count its calls
            calls = self.trained.compiled[..., 1].max()
            torch._assert_async(calls <= graph.MOST_UNSTEPPED_CALLS, graph.NOTHING_STEPS)

    def _guess(self, loss: Tensor | float | None, call: Call) -> None:
        """Each entry is owed a share of the loss. A limit of 0 gives no size, and counts as 1."""
        table, absent = self.dual.table, call.absent
        size = widened(torch.as_tensor(0.0 if loss is None else loss).detach(), table.device)
        size = size.abs().mean().nan_to_num(0, 0, 0)
        if is_distributed():
            distributed.all_reduce(size)
            size /= distributed.get_world_size()
        count, excess = (~absent).sum().clamp(min=1), call.excess.masked_fill(absent, 0)
        typical = excess.abs().sum() / count  # for the entries that have no value yet
        violation = typical.where(absent, excess) if call.rows is None else typical
        share = size.masked_fill(size == 0, _UNKNOWN_LOSS) / count
        limit = self._bound.abs().masked_fill(self._bound == 0, 1)
        table[:-1] = torch.stack(automatic.with_guess(self.dual.state, share, violation, limit))


def _beside(like: Tensor, x: Tensor | float) -> Tensor:
    if isinstance(x, Tensor):
        return x.detach().to(like.dtype).to(like.device)
    return like.new_full((), x) if isinstance(x, (int, float)) else like.new_tensor(x)


def _is_readable(x: Tensor) -> bool:
    """Whether looking at its values neither waits for a device nor breaks a compiled graph."""
    return x.is_cpu and not torch.compiler.is_compiling()


def _limit(name: str, value: Limit, shape: int | Sequence[int] | None) -> Tensor:
    limit = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach().clone()
    if limit.numel() == 0 or not math.isfinite(limit.abs().max()):
        raise ValueError(f"{name} must be finite, but got {value!r}.")
    if shape is None:
        return limit
    sizes = [shape] if isinstance(shape, int) else shape
    size = [arguments.count("each entry of shape", entry) for entry in sizes]
    try:
        return limit.expand(size)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {list(limit.shape)}, which does not fit {size}."
        ) from None
