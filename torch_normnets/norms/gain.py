"""A positive factor on a head's output, which lets it learn costs in any unit.

The gain is exp(96 × the mean of many terms). Adam moves each term by about its rate, whatever the
size of the gradient, so the logarithm moves at 96 times that rate: a factor of 1,000 takes 72
steps at 1e-3. SGD shares the gradient out among the terms, so it moves the logarithm at only
96² / 65,521 = 0.14 times its rate. One term would multiply SGD's rate by 9,216, and scaling its
gradient down would make that gradient false.
"""

import math
import warnings

import torch
from torch import Tensor, nn

from torch_normnets import arguments

TERMS = 65_521
"""A prime, so that no layer's parameter has this shape."""

_SPEED = 96.0
_LOG_LIMIT = 20.0
"""Keeps the gain positive and finite for every value of the terms."""


def gain_of(terms: Tensor) -> Tensor:
    total = terms.sum(dtype=torch.float32) if terms.element_size() < 4 else terms.sum()
    return nn.functional.hardtanh(total * (_SPEED / TERMS), -_LOG_LIMIT, _LOG_LIMIT).exp()


def scaled(value: Tensor, terms: Tensor) -> Tensor:
    product = value * gain_of(terms)
    return product if value.ndim else product.to(value.dtype)  # only two scalars promote


@torch.no_grad()
def set_gain(terms: Tensor, value: float) -> None:
    log = math.log(arguments.positive("output_gain", value))
    if abs(log) >= _LOG_LIMIT:
        raise ValueError(
            f"output_gain must be between {math.exp(-_LOG_LIMIT):.1g} and "
            f"{math.exp(_LOG_LIMIT):.1g}, but got {value:g}. Rescale the costs."
        )
    terms.fill_(log / _SPEED)


class StepWatch:
    """A hook for the first backward passes, which warns of a rate that the gain cannot bear."""

    def __init__(self) -> None:
        self._passes, self._last = 0, math.nan

    def __call__(self, terms: Tensor) -> None:
        self._passes += 1
        is_plain = type(terms) is nn.Parameter and not terms.is_meta
        if self._passes > 32 or not is_plain:
            return
        if terms.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        now = gain_of(terms.detach()).log().item()
        if abs(now - self._last) > 2:
            self._passes = 32
            warnings.warn(
                f"A head's gain changed {math.exp(abs(now - self._last)):.3g}-fold in one step, so "
                "it may overshoot and collapse to zero. Give the head a lower rate (for Adam, at "
                "most 0.01) in a parameter group of its own, or pass learn_gain=False.",
                stacklevel=1,
            )
        self._last = now


def is_gain(parameter: Tensor) -> bool:
    """For recipes that set the scale from the data, and whose rates are too high for a gain."""
    return parameter.shape == (TERMS,)
