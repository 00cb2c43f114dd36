"""The automatic rule: PID control of λ, in units that it measures.

    integral ← integral + rate · unit · e / scale,    scale = spread + 0.15 band
    λ = integral + unit · ((e + 0.8 (e − fast)) / band + 0.4 mean / scale)

The integral is linear in the violation e, and its gain is fixed before e is seen. So it comes to
rest where the mean of e is zero, whatever the noise. All else only sets that gain, or damps.
`unit` scales with λ, and `spread` and `band` with e, so the rule has no units of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_normnets.constraints.multipliers.state import SLOW, TINY, State, constant, observed

RATE, FIRST_SEARCH_RATE, SEARCH_RATE = 0.018, 0.045, 0.11
"""The share of its unit by which λ moves in a step, once the limit has been met and before."""
FIRST_UNIT = 0.06
"""λ × violation / loss is a pure number, and mostly above this. A low start is the safe one."""
LARGEST_VALUE = 200.0
"""In multiples of the scale. A spike beyond that is a glitch, and counts as this."""
LEAD, SLOW_GAIN = 0.8, 0.4
NOISE_WIDENING, BAND_SHARE, BAND_DECAY = 6.0, 0.15, 0.03
NEARLY_MET, SEARCH_DECAY = 0.3, 0.15
UNIT_MEMORY, MOST_HASTE, TURNS = 500, 4.0, 3
LEAST_SPREAD, LARGEST_TERM = 2**-20, 1e10


class Context(NamedTuple):
    signed: bool
    size: float
    """Of the limit, as a power of two."""
    steps: int
    patience: float
    """The steps within which the limit should be met."""
    turn: int
    """Slow changes take turns, so that a step launches few operations."""
    share: Tensor | None = None
    """Of the entries that have a value. One that seldom has moves faster, and needs no damping."""


def with_guess(state: State, loss: Tensor, violation: Tensor, limit: Tensor) -> State:
    """First values for what it has not measured yet. A given λ is moved gently at first."""
    is_given = (state.band == 0) & (state.integral != 0)
    search = state.search.masked_fill(is_given, 0.1)
    guess = search * FIRST_UNIT * loss / (limit + violation.abs())
    return state._replace(
        unit=state.unit.maximum(guess),
        search=search,
        band=state.band + is_given * limit,
        fast=state.fast.where(state.novelty < 1, violation + TINY),
    )


def update(old: State, violation: Tensor, context: Context) -> State:
    scale = old.spread.add(old.band, alpha=BAND_SHARE)
    relative = (violation / scale).clamp(-LARGEST_VALUE, LARGEST_VALUE)
    integral = old.integral.addcmul(_rate(old, context), old.unit * relative)

    # The proportional term damps swings, and its lead makes up for acting a step late. Noise and
    # fast swings widen the band at once, which keeps them out of λ; the mean then damps alone.
    e = constant(-TINY, scale).addcmul(relative, scale)  # never 0, which would give 0/0
    new = observed(old, e, LEAST_SPREAD * context.size)
    band = old.band.maximum(new.spread.addcdiv(new.noise, new.spread, value=NOISE_WIDENING))
    mean = new.recent if context.signed else new.slow  # nothing stops an equality's swings at 0
    damping = (old.fast.lerp(e, 1 + LEAD) / band).addcdiv(mean, scale, value=SLOW_GAIN)
    damping = damping if context.share is None else damping * context.share
    value = integral.addcmul(old.unit, damping)
    if not context.signed:
        value, integral = torch._foreach_clamp_min([value, integral], 0)
    new = new._replace(value=value, integral=integral, band=band, last=violation)
    return (_narrow_band, _end_search, _follow_integral)[context.turn](new, context)


def _rate(state: State, context: Context) -> Tensor:
    """While searching, λ grows by percentages, but waits if the violation will vanish in time.

    More would not hurry an optimizer that is at its top speed, and would wreck the model.
    """
    steps, trend = max(context.patience * SLOW, 1e-6), state.fast / state.slow
    if context.share is not None:
        trend = 1 + (trend - 1) * context.share
    # `fast` is about 1 / SLOW steps ahead of `slow`. The search's rate is 0 on pace, `growth` at
    # a standstill, and twice that if the violation grows.
    trend = trend.clamp(1 - 1 / steps, 1 + 1 / steps)
    # The longer it takes, the further off the first guess was.
    growth = min(SEARCH_RATE, FIRST_SEARCH_RATE * (1 + context.steps / 150))
    faster = torch.rsub(trend, growth * (1 - steps) - RATE, alpha=-growth * steps)
    rate = constant(RATE, trend).addcmul(state.search, faster)
    return rate if context.share is None else rate / context.share.clamp(min=1 / MOST_HASTE)


def _narrow_band(state: State, context: Context) -> State:
    """A violation that keeps its sign shows that the gain is too low."""
    persistence = (state.slow / state.spread).square().clamp(max=3)
    band = state.band.addcmul(state.band, persistence, value=-TURNS * BAND_DECAY)
    cap = LARGEST_TERM / context.size  # for a limit that cannot be met
    return state._replace(band=band, integral=state.integral.clamp(-cap, cap))


def _end_search(state: State, context: Context) -> State:
    """It ends for good once the violation is small or reversed, as far as λ has caused that."""
    spread, size, decay = state.spread, state.integral, TURNS * SEARCH_DECAY
    if context.signed:
        spread, size = spread.copysign(size), size.abs()
    kept = constant(1 - decay * NEARLY_MET, size).addcdiv(state.slow, spread, value=decay)
    return state._replace(search=state.search * kept.clamp(0.1, 1) ** (size / state.unit))


def _follow_integral(state: State, context: Context) -> State:
    """At once in the search, and then so slowly that it cannot wind up. It rests while λ is 0."""
    size = state.integral.abs() if context.signed else state.integral
    unit = state.unit.addcmul(size.sign(), size - state.unit, value=TURNS / UNIT_MEMORY)
    return state._replace(unit=unit.maximum(state.search * size))
