"""The automatic rule for a multiplier: PI control of its logarithm, with gains that adapt.

The right multiplier is proportional to the loss, so no fixed rate suits two problems. Here:

- the violation counts relative to its own recent size plus a share of the limit;
- λ = unit × sinh(θ) and the controller moves θ, so λ changes by percentages when large, and passes
  through zero in finite time;
- the gain falls whenever the violation changes sign, which ends swings and averages noise, and
  recovers while the violation persists;
- λ stops growing once its term dominates the gradient. More would not speed up an adaptive
  optimizer, and would inflate its second moments for thousands of steps. A violation that does not
  move gets a bounded allowance beyond that, as the term may dominate in only some of the weights.

The constants come from a random search over twenty small problems at three loss scales.
"""

from dataclasses import dataclass

from torch_normnets.constraints.arrays import Array, at_least, at_most, clip, lerp, library, where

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
_ALLOWANCE = 70
"""About how many steps λ grows freely although it dominates, if the violation does not move."""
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
    "effort": 0.0,  # the steps of `_ALLOWANCE` that this violation has used
}


@dataclass(frozen=True)
class Evidence:
    """What the caller knows beside the violation."""

    tolerance: Array | float
    """A violation that counts as moderate."""
    balance: Array | None = None
    """The λ at which the constraint's gradient matches the loss's, if they are seen apart."""
    gradient: Array | None = None
    """Otherwise, the norm of their sum."""


State = dict[str, Array]


def automatic_step(old: State, violation: Array, evidence: Evidence, signed: bool) -> State:
    """The next state. λ stays at zero for as long as the limit holds."""
    integral, is_on, xp = old["integral"], old["integral"] != 0, library(violation)
    crossed = (violation * old["error"] < 0) & is_on
    new = _remembered(old, violation, crossed)
    # A limit of zero does not say what a small violation is, so the worst one so far must.
    tolerance = evidence.tolerance + (evidence.tolerance == 0) * 0.2 * new["peak"]
    usual = new["spread"] + tolerance + 1e-30
    error, trend = clip(violation / usual, -3, 3), (violation - old["error"]) / usual

    # A violation that leans to one side is no swing of our own making. Nor is noise, which leaps
    # across the limit every step or two; but norms have no such noise.
    is_swinging = abs(new["lean"]) < 0.2 * new["spread"] + 0.04 * evidence.tolerance
    leaps = abs(trend) > 0.2
    if evidence.balance is None:
        unit, room = _scale_from_itself(old, new, evidence.gradient)
        is_swinging = is_swinging & ~(crossed & leaps & (old["streak"] < 3))
    else:
        unit, room = _scale_from_balance(old, new, evidence.balance)
        is_swinging = is_swinging | leaps
    gain = new["gain"] = _adapted(new["gain"], error, crossed, new["streak"], is_swinging)

    push = _INTEGRAL_GAIN * gain * clip(error + _LOOK_AHEAD * trend, -3, 3)
    angle = xp.arcsinh(integral / unit) + where(push * integral > 0, push * room, push)
    if not signed:
        angle = at_least(angle, 0) * (is_on | (violation > 0))
    kick = _PROPORTIONAL_GAIN * at_most(gain, 1) * error
    new["integral"] = clip(unit * xp.sinh(angle), -_LARGEST, _LARGEST)
    new["value"] = clip(unit * xp.sinh(angle + kick), -_LARGEST, _LARGEST)
    # A long violation is judged against all of its own past; otherwise memory is short.
    new["age"] = where(crossed | ~is_on, at_most(new["age"], 2 * _MEMORY), new["age"])
    return new


def _remembered(old: State, violation: Array, crossed: Array) -> State:
    age = old["age"] + 1
    spread = lerp(old["spread"], abs(violation), 1 / at_most(age, _MEMORY))
    return {
        "error": violation,
        "age": age,
        "spread": spread,
        "peak": at_least(old["peak"], spread),
        "lean": lerp(old["lean"], violation, 1 / _MEMORY),
        "streak": (old["streak"] + 1) * ~crossed,
    }


def _scale_from_balance(old: State, new: State, balance: Array) -> tuple[Array, Array]:
    """The unit of λ, and the share of its growth that is allowed. Fills in `size` and `gain`."""
    size = new["size"] = lerp(old["size"], balance, 1 / at_most(new["age"], _MEMORY // 2))
    new["gain"] = at_most(old["gain"], 1)  # there is nothing to search for
    return 0.6 * size + 1e-30, 1 / (1 + (old["integral"] / (size + 1e-30)) ** 2)


def _scale_from_itself(old: State, new: State, gradient: Array | None) -> tuple[Array, Array]:
    """The same without that knowledge: λ dominates when the whole gradient grows along with it."""
    is_on, age = old["integral"] != 0, new["age"]
    room, start = library(age).ones_like(age), 1e-3
    if gradient is not None:
        usual = new["gradient"] = lerp(old["gradient"], gradient, 1 / age)
        room = clip(2.25 - 1.25 * gradient / (usual + 1e-30), 0, 1)
        start = where(usual > 0, 0.1 * usual, start)  # so that the loss's scale does not matter
    size = where(old["size"] > 0, old["size"], start)
    size = where(is_on, lerp(size, abs(old["integral"]), 0.05), size)
    new["size"] = where(is_on, size, old["size"])
    new["gain"] = where(is_on & (room < 0.5), at_most(old["gain"], 1), old["gain"])
    # What is left of a much larger violation is not stuck; it only falls slowly, under noise.
    stays = abs(new["error"]) > at_least(0.99 * new["spread"], 0.1 * new["peak"])
    is_stuck = stays & (room < 0.5)
    effort = new["effort"] = (old["effort"] + is_stuck) * (is_on & (new["streak"] > 0))
    allowed = is_stuck * 0.5 * (_ALLOWANCE / at_least(effort, _ALLOWANCE)) ** 2
    return 0.12 * size + 1e-20, at_least(room, allowed)


def _adapted(gain: Array, error: Array, crossed: Array, streak: Array, is_swinging: Array) -> Array:
    """Only a swing takes the gain beneath the floor that keeps it following a drift."""
    recovered = gain * (1 + _RECOVERY * abs(error) * (streak > _PATIENCE))
    floor = where(is_swinging, _LEAST_GAIN / 100, at_most(1.15 * gain, _LEAST_GAIN))
    moved = where(crossed, _BACK_OFF * at_most(gain, 1), at_most(recovered, at_least(gain, 1)))
    return at_least(moved, floor)
