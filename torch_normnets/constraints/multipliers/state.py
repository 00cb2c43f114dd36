"""The state of a multiplier, and the running means of its violation e that every rule keeps."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

FAST, SLOW, RECENT, NOISE, LONG = 0.3, 0.08, 0.01, 0.002, 0.001
"""The weight of a new value in each running mean."""
TINY = 1e-30
ALLOWANCE = 0.01
"""The share of a limit by which a quantity may be over, and still count as within it."""


class State(NamedTuple):
    """Each field has the shape of the constraint."""

    value: Tensor
    """λ."""
    integral: Tensor
    unit: Tensor
    """The usual size of λ."""
    search: Tensor
    """Falls from 1 toward 0 once the limit has been met."""
    band: Tensor
    """The proportional band: the violation that adds one `unit` to λ."""
    fast: Tensor
    slow: Tensor
    recent: Tensor
    spread: Tensor
    """The long mean of |e|."""
    noise: Tensor
    """The long mean of (e − fast)²."""
    novelty: Tensor
    """About 3/n after n values: the least weight of a new one, so that no start is remembered."""
    last: Tensor


def init(value: Tensor) -> State:
    """For a first λ. A spread that is too large to matter stands for one that is not known."""
    zero, one = torch.zeros_like(value), torch.ones_like(value)
    rule = value, value, value.abs(), one, zero
    return State(*rule, TINY * one, TINY * one, zero, one / TINY, zero, one, zero + torch.nan)


def observed(state: State, e: Tensor, least: float = TINY) -> State:
    """The state with one more value in its means. The spread stays above `least`."""
    means = state.fast, state.slow, state.recent, state.spread, state.noise
    weights = torch._foreach_clamp_min([state.novelty] * 5, [FAST, SLOW, RECENT, LONG, NOISE])
    values = e, e, e, e.hypot(constant(least, e)), mse_loss(e, state.fast, reduction="none")
    novelty = state.novelty.addcmul(state.novelty, state.novelty, value=-1 / 3)
    return State._make([*state[:5], *torch._foreach_lerp(means, values, weights), novelty, e])


def is_met(state: State, limit: Tensor, signed: bool, mean: Tensor | None = None) -> Tensor:
    """Whether the recent mean is within the limit but for its noise, or else a given `mean`."""
    # A limit of zero does not say what is small, so the violations so far must.
    usual = state.spread.where(state.novelty < 1, 0)
    allowed = (ALLOWANCE * limit.abs()).where(limit != 0, 5 * ALLOWANCE * usual + 1e-6)

    def is_within(mean: Tensor, standard_errors: float = 0, weight: float = 0) -> Tensor:
        error = (state.noise * state.novelty.clamp(weight, 0.1) / 2).sqrt()
        return (mean.abs() if signed else mean) <= allowed + standard_errors * error

    if mean is not None:
        return is_within(mean)
    # The recent mean lags, both when the quantity comes to rest and when it has just left.
    is_at_rest = state.slow.abs().maximum(state.fast.abs()) <= allowed
    return is_at_rest | (is_within(state.recent, 3, RECENT) & is_within(state.slow, 4, SLOW))


def constant(value: float, like: Tensor) -> Tensor:
    """For operations that take only tensors. Making it anew would be one more launch."""
    return _constant(value, like.device, like.dtype, like.ndim)


@functools.lru_cache(1024)
@torch.inference_mode(False)
def _constant(value: float, device: torch.device, dtype: torch.dtype, axes: int) -> Tensor:
    return torch.full([1] * axes, value, device=device, dtype=dtype)
