"""A positive factor on a head's output, which lets it learn costs in any unit.

The gain is exp(96 × the mean of many terms). Adam moves each term by about its rate, whatever the
size of the gradient, so the logarithm moves at 96 times that rate: a factor of 1,000 takes 72
steps at 1e-3. SGD shares the gradient out among the terms, so it moves the logarithm at only
96² / 65,521 = 0.14 times its rate. One term would multiply SGD's rate by 9,216, and scaling its
gradient down would make that gradient false.
"""

import math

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


def is_gain(parameter: Tensor) -> bool:
    """For recipes that set the scale from the data, and whose rates are too high for a gain."""
    return parameter.shape == (TERMS,)
