"""Steps a model's Lagrange constraints."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_normnets.constraints.graph import StepWatch
from torch_normnets.constraints.lagrange import LagrangeConstraint
from torch_normnets.constraints.rules.base import Clock, Rule, Status, Step, summary
from torch_normnets.constraints.weights.sharding import gathered

_MOST_CURVES = 16
_SIGNS = {"max_value": "<=", "min_value": ">=", "equals": "="}


def constraints_in(model: nn.Module) -> dict[str, LagrangeConstraint]:
    return {name: m for name, m in model.named_modules() if isinstance(m, LagrangeConstraint)}


class Ascent(Rule):
    owner = "DualAscent"

    def __init__(self) -> None:
        self.constraints: dict[str, LagrangeConstraint] = {}
        self.validation: dict[str, Tensor] = {}
        """The mean violations in the last validation. NaN for an entry that was not seen."""
        self._model: nn.Module | None = None
        self._clock = Clock()
        self._marks: list[tuple[list, Tensor | None]] = []

    @property
    def needs_steps(self) -> bool:  # type: ignore[override]
        return any(constraint.trained for constraint in self.constraints.values())

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        self.adopt(model)
        self._model, self._clock = model, clock
        if not self.constraints:
            raise ValueError(
                f"DualAscent found no LagrangeConstraint in {type(model).__name__}. Assign each "
                "to an attribute of the model, or put them in a ModuleList or ModuleDict."
            )

    def adopt(self, model: nn.Module) -> None:
        found = constraints_in(model).items()
        self.constraints = {name.replace("_orig_mod.", ""): one for name, one in found}
        for constraint in self.constraints.values():
            constraint.watch = None

    def end(self) -> None:
        self.discard()
        for constraint in self.constraints.values():
            constraint.watch, constraint.stage = StepWatch(), None
        self.constraints, self.validation, self._marks, self._model = {}, {}, [], None

    def set_stage(self, stage: Literal["training", "validation"] | None) -> None:
        for constraint in self.constraints.values():
            vars(constraint)["stage"] = stage  # `Module.__setattr__` is slow

    def begin_batch(self) -> None:
        self._marks = [constraint.trained.mark() for constraint in self.constraints.values()]
        self.set_stage("training")

    def forget_batch(self) -> None:
        for constraint, mark in zip(self.constraints.values(), self._marks, strict=False):
            constraint.trained.rewind(*mark)

    def end_validation(self) -> dict[str, Tensor]:
        """The curves of its calls."""
        self.set_stage(None)
        self.validation = {}
        curves: dict[str, Tensor] = {}
        for name, constraint in self.constraints.items():
            call = constraint.validated.take()
            if call is not None and not call.absent.all():
                seen = call.excess.masked_fill(call.absent, torch.nan)
                mean = torch.full_like(constraint.dual.state.value, torch.nan)
                mean[... if call.rows is None else call.rows] = seen.to(mean)
                self.validation[name] = mean
                curves |= _curves(f"{name}/val_violation", mean)
        return curves

    def after_step(self, step: Step) -> None:
        def loss() -> Tensor | None:
            parts = [gathered(x).detach().float().mean() / scale for x, scale in step.losses]
            return sum(parts[1:], parts[0]) if parts else None

        progress = (self._clock.done, self._clock.total) if self._clock.total else None
        for constraint in self.constraints.values():
            constraint.advance(loss, progress, step.took_effect)
        self._marks = []

    def discard(self) -> None:
        for constraint in self.constraints.values():
            constraint.discard()
        self._marks = []

    before_retrial = discard  # of a line search's points, only the last counts

    def is_adapting(self) -> bool:
        return any(constraint.is_adapting() for constraint in self.constraints.values())

    def curves(self) -> dict[str, Tensor]:
        curves: dict[str, Tensor] = {}
        for name, constraint in self.constraints.items():
            curves |= _curves(f"{name}/multiplier", constraint.dual.state.value.clone())
            curves |= _curves(f"{name}/violation", constraint.violation)
            curves[f"{name}/skipped_updates"] = constraint.dual.table[-1].max()
        return curves

    def statuses(self, label: str) -> list[Status]:
        return [_status(name, constraint) for name, constraint in self.constraints.items()]

    def is_feasible(self) -> bool:
        """By the last validation, for each constraint that it called."""
        return all(
            c.satisfied
            if (mean := self.validation.get(name)) is None
            else c.is_met(mean)[~mean.isnan()].all()
            for name, c in self.constraints.items()
        )

    def refuse_lost_weights(self) -> None:
        """Raise if an absent value has made the weights NaN. It waits for the device."""
        for name, constraint in self.constraints.items():
            has_diverged = (
                constraint.violation.abs().cpu() > 1e6 * (1 + constraint.limit.abs())
            ).any()
            if self._model is None or has_diverged or not constraint.dual.table[-1].any():
                continue
            if not all(gathered(x.detach().sum()).isfinite() for x in self._model.parameters()):
                raise FloatingPointError(
                    f"The weights are no longer finite, after the constraint {name} was given a "
                    "value that was not. If that is a mean over no samples, its gradient is 0 / 0. "
                    f"Write self.{name}(sums / counts.clamp(min=1), weight=counts)."
                )


def _curves(name: str, values: Tensor) -> dict[str, Tensor]:
    if values.numel() > _MOST_CURVES:  # some entries may not have been seen
        return {
            f"{name}_mean": values.nanmean(),
            f"{name}_max": values.nan_to_num(-torch.inf).max(),
        }
    parts = enumerate(values.flatten()) if values.numel() > 1 else [("", values)]
    return summary(name, {str(i): part for i, part in parts})


def _status(name: str, constraint: LagrangeConstraint) -> Status:
    state, kind = constraint.dual.state, constraint.kind
    recent = state.recent.where(state.novelty < 1, torch.nan).flatten().cpu()
    limits, is_met = constraint.limit.flatten(), constraint.is_met().flatten().cpu()
    excess = (recent.abs() if kind == "equals" else recent) / limits.abs().where(limits != 0, 1)
    worst = int((excess.atan() + 4 * ~is_met).nan_to_num(-4).argmax())
    value = limits[worst] + recent[worst] * (-1 if kind == "min_value" else 1)
    label = f"{name}[{worst}]" if len(limits) > 1 else name
    numbers = value.item(), state.value.flatten()[worst].item()
    return Status(label, f"{_SIGNS[kind]} {limits[worst]:g}", *numbers, constraint.satisfied)
