"""Takes rules through the steps of optimizers, with their closures, scalers and skipped steps."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from torch_normnets.constraints import hooks
from torch_normnets.constraints.hooks import Closure
from torch_normnets.constraints.rules.base import Clock, Rule, Step, WeightRule
from torch_normnets.constraints.weights.sharding import local
from torch_normnets.constraints.weights.weight import Weight

_MOST_ROUNDS = 500


class Driver:
    """Each rule edits each gradient once, and hears once of each real step.

    A Trainer calls `prepare` ahead of clipping. Elsewhere the optimizer's own hook does.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.clock = Clock()
        self.rules: list[Rule] = []
        self.limits: list[WeightRule] = []
        self.optimizers: list[Optimizer] = []
        self._losses: list[tuple[Tensor, Tensor | float]] = []
        self._versions, self._sizes = 0, list[float]()
        self.steps_seen, self.has_started = 0, False
        self._originals: list[tuple[Weight, Tensor]] = []
        self._undo: list[Callable[[], None]] = []
        self._step: Step | None = None
        self._is_prepared = self._is_real = self._watches_writes = False
        self._evaluating: Optimizer | None = None
        self._opened_by: Optimizer | None = None
        """The outermost of a wrapper and its inner optimizers whose step is under way."""
        self._overlap: tuple[list[list[Weight]], list[WeightRule]] = ([], [])
        self.follow(optimizers)

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Hook into these instead of the optimizers so far."""
        while self._undo:
            self._undo.pop()()
        self.optimizers = list(map(hooks.unwrapped, optimizers))
        for optimizer in self.optimizers:
            for member in hooks.family(optimizer):
                around = partial(self._before, optimizer), partial(self._after, optimizer)
                self._undo += hooks.hook_into(member, *around)
        for rule in self.rules:
            rule.follow(self.optimizers)

    @torch.no_grad()
    def add(self, rule: Rule, model: nn.Module) -> None:
        rule.begin(model, self.optimizers, self.clock)
        self.rules = sorted([*self.rules, rule], key=lambda one: one.order)
        self.limits = [r for r in self.rules if isinstance(r, WeightRule) and r.holds_limit]
        if isinstance(rule, WeightRule) and rule.holds_limit:
            self._refuse_hidden_weights(rule)

    @torch.no_grad()
    def start(self, keeps_originals: bool = False) -> None:
        """Training begins from the weights as they are now."""
        may_resume = keeps_originals and any(rule.is_waiting() for rule in self.rules)
        for rule in self.rules:
            rule.start()
        self.has_started = True
        self._originals = [*self.repair(may_resume).items(), *self._originals]

    @torch.no_grad()
    def restart(self) -> None:
        """A state was loaded, so a limit that took resumed weights for the start must undo that."""
        if self._originals and self._versions == self._current_versions():
            restore(self._originals)
            self.repair()

    def remove(self, rule: Rule) -> None:
        rule.end()
        self.rules = [other for other in self.rules if other is not rule]
        self.limits = [other for other in self.limits if other is not rule]
        if not self.rules:
            self.follow([])

    @torch.no_grad()
    def prepare(
        self, optimizer: Optimizer, share: float = 1.0, scaler: GradScaler | None = None
    ) -> None:
        """The gradients are complete. They come from this `share` of a full step's batches."""
        optimizer = hooks.unwrapped(optimizer)
        if self._is_prepared or (self._step and self._step.optimizer is not optimizer):
            self.abandon()
        step = self._step = self._step or Step(optimizer)
        groups = optimizer.param_groups  # not as a list, since the first parameter mostly decides
        has_gradients = any(p.grad is not None for group in groups for p in group["params"])
        self._is_prepared, self._originals = True, []
        is_feigned = not optimizer.state and hooks.is_making_state()
        self._is_real = has_gradients and share > 0 and not is_feigned
        if self._is_real:
            step.scale = _pending_scale(optimizer, scaler)
            step.weighting = step.scale if share == 1 else share * step.scale
            for rule in self.rules:
                rule.edit_gradients(step)

    def abandon(self) -> None:
        """If a step was prepared, a scaler or an exception has withheld it."""
        if self._is_prepared:
            self._losses = []
            for rule in self.rules:
                rule.discard()
                rule.forget_step()
        self._step, self._is_prepared, self._opened_by = None, False, None

    @torch.no_grad()
    def enforce(self) -> None:
        for rule in self.limits:
            if not rule.is_entering():
                rule.enforce()
        self._reconcile()

    @torch.no_grad()
    def repair(self, keeps_originals: bool = False, in_full: bool = False) -> dict[Weight, Tensor]:
        """Enforce the limits that do not hold, whoever broke them. It waits for the device.

        Only `in_full` includes those that are still bringing their weights in.
        """
        originals: dict[Weight, Tensor] = {}
        if not self.has_started and any(rule.is_waiting() for rule in self.rules):
            return originals  # pretrained weights may yet be loaded, and must be seen as they are
        limits = [rule for rule in self.limits if not self._is_on_meta(rule)]
        limits = [rule for rule in limits if in_full or not rule.is_entering()]
        for _ in range(_MOST_ROUNDS):
            broken = []
            for rule in limits:
                if not rule.holds():
                    broken.append(rule)
                    kept = {weight.name for weight in originals}  # by another limit, perhaps
                    fresh = [
                        w for w in rule.weights.scope if keeps_originals and w.name not in kept
                    ]
                    originals |= {weight: weight.tensor.clone() for weight in fresh}
                    rule.enforce()
            if not any(rule in self._overlapping() for rule in broken):
                self._versions = self._current_versions()
                return originals
        sets = [f"{r.owner}({getattr(r, 'onto', '')})" for r in self._overlapping()]
        raise ValueError(
            f"{' and '.join(sets)} limit the same weights, and no point was found that is in all "
            "their sets. Loosen one, or give them different weights with params=."
        )

    def repair_if_written(self) -> None:
        """It costs almost nothing, but misses a write through `.data`."""
        self._watches_writes = True
        if self._versions != self._current_versions():
            self.repair()

    @torch.no_grad()
    def check_unseen_update(self) -> None:
        """A batch ended with no step of an optimizer, but the weights may have been set by hand."""
        self.enforce()
        if self.steps_seen or not (idle := [rule for rule in self.rules if rule.needs_steps]):
            return
        held = [
            local(p) for one in self.optimizers for p in hooks.parameters(one) if not is_lazy(p)
        ]
        size = sum(p.norm().item() for p in held)
        self._sizes += [size] if size not in self._sizes[-1:] else []
        if len(self._sizes) > 3:
            raise RuntimeError(
                f"The weights keep changing, but no optimizer steps, so {idle[0].owner} has "
                "nothing to act on. Update them with optimizer.step(), or limit them with MaxNorm "
                "or Projection, which need no optimizer."
            )

    def note_loss(self, loss: Tensor, scaler: GradScaler | None) -> None:
        scale = None if scaler is None else scaler._scale
        self._losses = [*self._losses[-255:], (loss.detach(), 1.0 if scale is None else scale)]

    def _current_versions(self) -> int:
        return sum([w.tensor._version for rule in self.limits for w in rule.weights.scope])

    def _before(
        self, optimizer: Optimizer, member: Optimizer, closure: Closure | None
    ) -> Closure | None:
        if self._opened_by is None or member is optimizer:
            self._opened_by = member
        if closure is not None:
            return partial(self._evaluate, optimizer, closure)
        if not (self._is_prepared and self._step and self._step.optimizer is optimizer):
            self.prepare(optimizer)
            self._opened_by = member
        return None

    def _evaluate(self, optimizer: Optimizer, closure: Closure) -> Any:
        if self._evaluating is optimizer:  # wrapped twice, by a step that calls another
            return closure()
        if self._step is None or self._step.optimizer is not optimizer:
            opened_by = self._opened_by
            self.abandon()
            self._step, self._opened_by = Step(optimizer), opened_by
        step = self._step
        if step.evaluations:
            self._losses = []
            for rule in self.rules:
                rule.before_retrial()
        step.evaluations += 1
        outer, self._evaluating, self._is_prepared = self._evaluating, optimizer, False
        try:
            loss = closure()
        except BaseException:
            self._is_prepared = True
            self.abandon()
            raise
        finally:
            self._evaluating = outer
        if not self._is_prepared:
            self.prepare(optimizer)
        if loss is None or not self._is_real or not _reads_the_loss(optimizer):
            return loss
        with torch.no_grad():
            term = sum(rule.loss_term() for rule in self.rules)
        return loss + step.weighting * term if isinstance(term, Tensor) else loss

    @torch.no_grad()
    def _after(self, optimizer: Optimizer, member: Optimizer) -> None:
        if self._opened_by not in (None, member):
            return  # a wrapper's step goes on after that of the optimizer inside it
        step, found_inf = self._step, getattr(optimizer, "found_inf", None)
        overflowed = found_inf is not None and found_inf.is_cpu and found_inf.any()
        if step is None or overflowed or not (self._is_prepared and self._is_real):
            self.abandon()
            for limit in self.limits:
                limit.weights.of(optimizer)  # notices layers that were added
            if not hooks.is_making_state():
                self.enforce()
            return
        self._step, self._is_prepared, self._opened_by = None, False, None
        step.losses, self._losses = self._losses, []
        if found_inf is not None and not found_inf.is_cpu:  # to read it would be to wait
            step.took_effect = found_inf.squeeze() == 0
        for rule in self.rules:
            rule.after_step(step)
        self._reconcile()
        self.clock.done, self.steps_seen = self.clock.done + 1, self.steps_seen + 1
        if isinstance(optimizer, LBFGS) and any(rule.is_adapting() for rule in self.rules):
            hooks.shield_curvature(optimizer)
        for rule in self.rules:
            rule.forget_step()

    def _reconcile(self) -> None:
        """Limits on the same weights may have broken each other."""
        rules = self._overlapping()
        if not all(rule.only_shrinks for rule in rules):
            self.repair()
        if self._watches_writes:
            self._versions = self._current_versions()

    def _overlapping(self) -> list[WeightRule]:
        scopes = [rule.weights.scope for rule in self.limits]
        if len(scopes) < 2:
            return []
        if scopes != self._overlap[0]:
            held = {
                r: {id(x) for w in r.weights.scope for x in w.keys.values()} for r in self.limits
            }
            pairs = [pair for pair in combinations(held, 2) if held[pair[0]] & held[pair[1]]]
            self._overlap = scopes, [r for r in self.limits if any(r in pair for pair in pairs)]
        return self._overlap[1]

    def _is_on_meta(self, rule: WeightRule) -> bool:
        return rule.weights.selected[0].tensor.is_meta

    def _refuse_hidden_weights(self, rule: WeightRule) -> None:
        for optimizer in self.optimizers:
            name = type(optimizer).__name__
            has_modes = any("train_mode" in x for x in (vars(optimizer), *optimizer.param_groups))
            if has_modes and rule.weights.of(optimizer):
                raise ValueError(
                    f"{rule.owner} cannot work with {name}, which rebuilds the weights "
                    "from copies of its own that the limit would not reach. Use another optimizer "
                    "for these weights, or NormBudget with a number for lr."
                )


@torch.no_grad()
def restore(originals: Iterable[tuple[Weight, Tensor]]) -> None:
    """Undo a repair."""
    for weight, original in originals:
        local(weight.tensor).copy_(local(original))


def _pending_scale(optimizer: Optimizer, scaler: GradScaler | None) -> Tensor | float:
    """What the gradients are still scaled by: a fused optimizer unscales inside its step."""
    if scaler is None or scaler._scale is None:
        scale = getattr(optimizer, "grad_scale", None)
        return 1.0 if scale is None else scale
    is_unscaled = scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.UNSCALED
    return 1.0 if is_unscaled else scaler._scale


def _reads_the_loss(optimizer: Optimizer) -> bool:
    from_torch = type(optimizer).__module__.startswith(torch.optim.__name__)
    return isinstance(optimizer, LBFGS) or not from_torch
