"""The automatic rule for a multiplier: PI control of its logarithm, with gains that adapt.

The right multiplier is proportional to the loss, so no fixed rate suits two problems. Here:

- the violation counts relative to its own recent size plus a share of the limit;
- λ = unit × sinh(θ) and the controller moves θ, so λ changes by percentages when large, and passes
  through zero in finite time;
- the gain falls whenever the violation changes sign, which ends swings and averages noise, and
  recovers while the violation persists;
- λ stops growing once its term dominates the gradient. More would not speed up an adaptive
  optimizer, and would inflate its second moments for thousands of steps.

The constants come from a random search over twenty small problems at three loss scales.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_INTEGRAL_GAIN = 0.12
_PROPORTIONAL_GAIN = 1.4
_LOOK_AHEAD = 1.5
_SEARCH_GAIN = 3.0
"""The gain at the start, while λ rises through orders of magnitude with no effect yet."""
_LEAST_GAIN = 0.035
_BACK_OFF = 0.62
_RECOVERY = 0.04
_PATIENCE = 20
"""Steps of one sign before the gain recovers. Momentum swings more quickly than that."""
_MEMORY = 60
_LARGEST = 1e10

AUTOMATIC_STATE = {
    "integral": 0.0,
    "gain": _SEARCH_GAIN,
    "spread": 0.0,  # the usual size of the violation
    "lean": 0.0,  # its recent mean
    "peak": 0.0,  # the largest spread so far
    "size": 0.0,  # the usual size of λ
    "gradient": 0.0,  # the usual norm of the whole gradient
    "streak": 0.0,  # the steps since the violation changed sign
    "age": 0.0,  # the steps that `spread` and `gradient` average over
}


@dataclass(frozen=True)
class Evidence:
    """What the caller knows beside the violation."""

    tolerance: Tensor | float
    """A violation that counts as moderate."""
    balance: Tensor | None = None
    """The λ at which the constraint's gradient would match the loss's, if the two are seen apart."""
    gradient: Tensor | None = None
    """Otherwise, the norm of their sum."""


def automatic_step(
    state: dict[str, Tensor], violation: Tensor, evidence: Evidence, signed: bool
) -> dict[str, Tensor]:
    """The entries of `state` that change. λ stays at zero for as long as the limit holds."""
    integral, age = state["integral"], state["age"] + 1
    is_on = integral != 0
    crossed = (violation * state["error"] < 0) & is_on
    spread = state["spread"].lerp(violation.abs(), age.clamp(max=_MEMORY).reciprocal())
    peak = state["peak"].maximum(spread)
    # A limit of zero does not say what a small violation is, so the worst one so far must.
    usual = spread + evidence.tolerance + (evidence.tolerance == 0) * 0.2 * peak + 1e-30
    error = (violation / usual).clamp(-3, 3)
    trend = (violation - state["error"]) / usual

    gradient, gain = state["gradient"], state["gain"]
    # Beneath its usual floor the gain ends a swing of our own making. Noise, which changes sign
    # every step or two, and a violation that leans to one side are no such swing.
    lean = state["lean"].lerp(violation, 1 / _MEMORY)
    is_centred = lean.abs() < 0.2 * spread + 0.04 * evidence.tolerance
    is_swinging = is_centred & ~(crossed & (state["streak"] < 3) & (trend.abs() > 0.2))
    if evidence.balance is None:
        size = state["size"].where(state["size"] > 0, 1e-3)
        size = size.lerp(integral.abs(), 0.05 * is_on.to(size.dtype))
        unit, room = 0.12 * size + 1e-20, torch.ones_like(size)
        if evidence.gradient is not None:
            gradient = gradient.lerp(evidence.gradient.expand_as(age), age.reciprocal())
            room = (2.25 - 1.25 * evidence.gradient / (gradient + 1e-30)).clamp(0, 1)
        gain = gain.where(~(is_on & (room < 0.5)), gain.clamp(max=1))
        # Dominant or not, a term that achieves nothing must go on growing, if ever more slowly.
        room = room.maximum((violation.abs() > 0.99 * spread) * (25 / age).clamp(max=0.5))
    else:
        size = state["size"].lerp(evidence.balance, age.clamp(max=_MEMORY // 2).reciprocal())
        unit, room = 0.6 * size + 1e-30, 1 / (1 + (integral / (size + 1e-30)) ** 2)
        gain = gain.clamp(max=1)
        is_swinging = is_swinging | (trend.abs() > 0.2)  # norms have no sampling noise
    streak = (state["streak"] + 1) * ~crossed
    recovered = gain * (1 + _RECOVERY * error.abs() * (streak > _PATIENCE))
    floor = (1.15 * gain).clamp(max=_LEAST_GAIN).where(~is_swinging, _LEAST_GAIN / 100)
    gain = (_BACK_OFF * gain.clamp(max=1)).where(crossed, recovered.minimum(gain.clamp(min=1)))
    gain = gain.maximum(floor)

    push = _INTEGRAL_GAIN * gain * (error + _LOOK_AHEAD * trend).clamp(-3, 3)
    angle = (integral / unit).asinh() + (push * room).where(push * integral > 0, push)
    if not signed:
        angle = angle.clamp(min=0) * (is_on | (violation > 0))
    kick = _PROPORTIONAL_GAIN * gain.clamp(max=1) * error
    # A long violation is judged against all of its own past; otherwise memory is short.
    is_settled = crossed | ~is_on
    return {
        "value": (unit * (angle + kick).sinh()).clamp(-_LARGEST, _LARGEST),
        "integral": (unit * angle.sinh()).clamp(-_LARGEST, _LARGEST),
        "error": violation,
        "gain": gain,
        "spread": spread,
        "peak": peak,
        "size": size,
        "gradient": gradient,
        "streak": streak,
        "lean": lean,
        "age": age.clamp(max=2 * _MEMORY).where(is_settled, age),
    }
