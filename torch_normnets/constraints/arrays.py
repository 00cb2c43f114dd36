"""Lets one piece of arithmetic run in numpy on a CPU, and in torch on other devices.

A multiplier's update is over a hundred operations on a few numbers, and numpy's calls cost a fifth
of torch's.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any
"""A tensor, or a numpy array or scalar."""


def as_array(x: Any) -> Array:
    """A CPU tensor as numpy, sharing its memory. Anything else is left as it is."""
    return x.detach().numpy()[()] if isinstance(x, Tensor) and x.is_cpu else x


def as_tensor(x: Array) -> Tensor:
    return x if isinstance(x, Tensor) else torch.from_numpy(np.asarray(x))


def library(x: Array) -> Any:
    """The module whose functions take `x`."""
    return torch if isinstance(x, Tensor) else np


def at_least(x: Array, low: Array) -> Array:
    return x.clamp(min=low) if isinstance(x, Tensor) else np.maximum(x, low)


def at_most(x: Array, high: Array) -> Array:
    return x.clamp(max=high) if isinstance(x, Tensor) else np.minimum(x, high)


def clip(x: Array, low: float, high: float) -> Array:
    return x.clamp(low, high) if isinstance(x, Tensor) else np.minimum(np.maximum(x, low), high)


def where(condition: Array, x: Array, y: Array) -> Array:
    return library(condition).where(condition, x, y)


def lerp(start: Array, end: Array, weight: Array) -> Array:
    return start + weight * (end - start)
