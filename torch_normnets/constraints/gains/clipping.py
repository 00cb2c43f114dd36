"""Lowers the gain of a map, mostly by clipping the singular values that are too large.

Scaling the whole map would also shrink every direction that was within the limit, at each step. So
it only removes what clipping has left, which is usually under 1%.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_normnets.constraints.gains.lanczos import Run, Triplets, largest_triplets
from torch_normnets.constraints.gains.maps import LinearMap

_AIM = 0.995
"""A little below the limit, so that an estimate which is low still keeps it."""
_MOST_ROUNDS = 3


class _Plan(NamedTuple):
    search: Run
    """Finds values to clip."""
    check: Run
    """Measures the largest."""
    again_above: float
    """One round of clipping does not remove a larger ratio to the limit."""


_MATRIX = _Plan(Run(12, 3, 160), Run(1, 18, 160), 1.5)
# Nearby frequencies are alike, so each is a further start, and one vector for each will do.
_CONVOLUTION = _Plan(Run(1, 10, 10), Run(1, 10, 10), 1.02)


def gains(form: LinearMap, kernel: Tensor, generator: torch.Generator) -> Tensor:
    """Of each piece. For a convolution it is an upper bound."""
    values = _triplets(form, kernel, _plan(form).check, generator).values
    return values[..., -1].amax(0) * form.allowance


def clip_(
    form: LinearMap, kernel: Tensor, limits: Tensor, free: Tensor | None, generator: torch.Generator
) -> bool:
    """Bring each piece within its limit, and say whether any was not. `free` masks the entries."""
    plan, on_grid = _plan(form), limits / form.allowance
    is_matrix = not form.has_frequencies and free is None
    is_search_exact = min(kernel.shape[-2:]) <= plan.search.exact_up_to
    clipped = torch.zeros_like(limits, dtype=torch.bool)
    for _ in range(_MOST_ROUNDS):
        left, values, right = _triplets(form, kernel, plan.search, generator)
        ratios = values[..., -1].amax(0) / on_grid
        if not (worst := ratios.max().item()) > 1:
            if is_search_exact or plan.search == plan.check:
                return bool(clipped.any())
            break
        clipped |= ratios > 1
        excess = (values - _AIM * on_grid[:, None]).relu() * (ratios > 1)[:, None]
        over = slice(-int(excess.count_nonzero(-1).max()), None)
        left, right = (left * excess.unsqueeze(-2))[..., over], right[..., over].mH
        if is_matrix:
            kernel.view(kernel.shape[-3:]).baddbmm_(left[0], right[0], alpha=-1)
        else:
            _descend_(kernel, form.adjoint(left @ right), excess, free)
        if is_matrix and is_search_exact and worst < 10:  # else rounding may have left too much
            return True
        if worst < plan.again_above:
            break
    ratios = gains(form, kernel, generator) / limits
    if (is_over := (ratios > 1) | (clipped & (ratios > _AIM))).any():
        kernel.mul_((_AIM / ratios).where(is_over, 1)[:, None, None])
    return bool((clipped | is_over).any())


def _descend_(kernel: Tensor, slope: Tensor, excess: Tensor, free: Tensor | None) -> None:
    """Polyak's step, for a kernel, which cannot change at one frequency alone.

    It goes to the nearest kernel at which the sum of the values, each weighted by its excess, has
    lost that excess. That is no further from any kernel within the limit.
    """
    slope = slope if free is None else slope * free
    size = slope.square().sum((-2, -1)).reshape(-1, kernel.shape[-3]).sum(0)
    step = excess.square().sum((0, 2)) / size.clamp(min=1e-30)
    kernel.addcmul_(slope, step[:, None, None], value=-1)


def _plan(form: LinearMap) -> _Plan:
    return _CONVOLUTION if form.has_frequencies else _MATRIX


def _triplets(form: LinearMap, kernel: Tensor, run: Run, generator: torch.Generator) -> Triplets:
    """`[frequencies, pieces, ...]`."""
    matrices = form.matrices(kernel)
    found = largest_triplets(matrices.flatten(0, 1), run, generator)
    return Triplets(*(x.unflatten(0, matrices.shape[:2]) for x in found))
