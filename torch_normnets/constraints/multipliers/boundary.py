"""The multiplier of a norm, read from the gradient.

On the boundary the best weights have ∇J + α∇Ω = 0, so α = −⟨∇J, ∇Ω⟩ / ‖∇Ω‖². With α∇Ω added and
the weights scaled back onto the boundary, any optimizer rests only there. Projection alone does so
only for SGD.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_RATE = 0.1


class State(NamedTuple):
    """Each field has one entry for each group."""

    value: Tensor
    """α."""
    held: Tensor
    """1 while the group is kept on the boundary, else 0."""
    ceiling: Tensor
    """Its largest allowed norm, as a multiple of the limit. Above 1 while it is brought in."""


def init(value: Tensor) -> State:
    return State(value, torch.zeros_like(value), torch.ones_like(value))


def update(state: State, reading: Tensor) -> State:
    """Average the readings of α, and release a group whose loss pulls it inward."""
    value = state.value.lerp(reading * state.held, _RATE).relu()
    return State(value, state.held * value.sign(), state.ceiling)
