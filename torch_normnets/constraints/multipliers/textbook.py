"""νPI control (Sohrabi et al., 2024), which without a proportional gain is the textbook rule.

ξ ← νξ + (1 − ν)e        λ ← max(0, λ + lr·e + proportional·Δξ)
"""

from typing import NamedTuple

from torch import Tensor

from torch_normnets.constraints.multipliers.state import State, observed


class Gains(NamedTuple):
    lr: float
    proportional: float = 0.0
    smoothing: float = 0.0
    """ν."""


def update(state: State, violation: Tensor, gains: Gains, signed: bool) -> State:
    e = violation.to(state.value.dtype)
    smoothed = e.lerp(state.fast, gains.smoothing)
    value = state.value.add(e, alpha=gains.lr)
    if gains.proportional:
        value = value.add(smoothed - state.fast, alpha=gains.proportional)
    value = value if signed else value.relu()
    # With these, the automatic rule can carry on from a checkpoint of this one.
    handover = {"integral": value, "unit": value.abs(), "band": 0 * value}
    return observed(state, e)._replace(value=value, fast=smoothed, **handover)
