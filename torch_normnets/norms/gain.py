"""A positive factor on a head's output, which lets it learn costs in any unit.

The gain is exp(48 × the mean of many terms). Adam moves each term by about its rate, whatever the
size of the gradient, so the logarithm moves at 48 times that rate: a factor of 1,000 takes 150
steps at 1e-3. SGD shares the gradient out among the terms, so it moves the logarithm at only
48² / 16,381 = 0.14 times its rate. One term would multiply SGD's rate by 2,304, and scaling its
gradient down would make that gradient false.
"""

import math

import torch
from torch import Tensor, nn

from torch_normnets import arguments

TERMS = 16_381
"""A prime, so that no layer's parameter has this shape."""

_SPEED = 48.0
_LOG_LIMIT = 20.0
"""Keeps the gain positive and finite for every value of the terms."""


def gain_of(terms: Tensor) -> Tensor:
    wide = terms.float() if terms.element_size() < 4 else terms
    return nn.functional.hardtanh(wide.mean() * _SPEED, -_LOG_LIMIT, _LOG_LIMIT).exp()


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


def is_gain(parameter: Tensor) -> bool:
    """For recipes that set the scale from the data, and whose rates are too high for a gain."""
    return parameter.shape == (TERMS,)
