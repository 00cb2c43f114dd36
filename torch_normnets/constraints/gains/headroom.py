"""Cheap upper bounds on a gain, by which a layer that is well within its limit is skipped."""

import math

import torch
from torch import Tensor

from torch_normnets.constraints.gains.lanczos import Run, largest_triplets
from torch_normnets.constraints.gains.maps import LinearMap
from torch_normnets.constraints.gains.responses import responses

_SHORT_RUN = Run(2, 6, 32)
_SHORTFALL = 1.1
"""An estimate may be too low by up to this factor."""


class Headroom:
    """Knows a layer's gain at some weights, and so a bound on it at all others.

    A map of t taps has at most √t times the largest singular value of its kernel as a matrix
    (Tsuzuku, Sato and Sugiyama, 2018). So a change raises its gain by at most √t times the
    change's Frobenius norm. Skipping changes no result, so none of this is saved.
    """

    def __init__(self, form: LinearMap, rows: Tensor, estimate: float) -> None:
        self._form, self._rows, self._gain = form, rows.clone(), _SHORTFALL * estimate
        self._factor = math.prod(form.phase_taps) ** 0.5 * form.allowance

    def is_below(self, limit: float, rows: Tensor, generator: torch.Generator) -> bool:
        """Whether the gain at these weights is surely below `limit`."""
        if self._gain + self._factor * torch.dist(rows, self._rows.to(rows)).item() < limit:
            return True
        if is_below := (gain := _SHORTFALL * self._flat_estimate(rows, generator)) < limit:
            self._rows, self._gain = rows.clone(), gain
        return is_below

    def _flat_estimate(self, rows: Tensor, generator: torch.Generator) -> float:
        matrices = responses(self._form.kernel(rows).flatten(2).unsqueeze(2), None)
        return self._factor * largest_triplets(matrices, _SHORT_RUN, generator).values.max().item()
