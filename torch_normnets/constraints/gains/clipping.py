"""Lowers the gain of a map, mostly by clipping the singular values that are too large.

Scaling the whole map would also shrink every direction that was within the limit, at each step. So
it only removes what clipping has left.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_normnets.constraints.gains.lanczos import Run, Triplets, largest_triplets
from torch_normnets.constraints.gains.maps import LinearMap
from torch_normnets.constraints.gains.responses import Responses, responses

AIM = 0.995
"""A little below the limit, so that an estimate which is low still keeps it."""
_MOST_ROUNDS, _AGAIN_ABOVE = 3, 1.5
"""One round of clipping does not remove a larger ratio to the limit."""
_LARGEST_RATIO = 1e3
"""Of an entry to the limit. Beyond it, clipping would leave only rounding errors, or overflow."""
_OVERSHOOT, _MOST_OVERSHOOT = 0.9, 0.05
"""A kernel's step leaves some frequencies over, so it goes further by this share of each excess,
up to this share of the limit. Below 1, that is still no further from any kernel inside."""
_PROBED_FREQUENCIES = 16
"""A gradient is averaged over steps, so a random few will do for it. The weights need them all."""


class _Plan(NamedTuple):
    search: Run
    """Finds values to clip."""
    check: Run
    """Measures the largest. The less it may fall short, the deeper it must go."""


# A check must find a value that is 1.5% above a flat spectrum, plus the grid's allowance. Nearby
# frequencies are alike, so each is a further start, and one vector for each will do.
_MATRIX = _Plan(Run(12, 3, 160), Run(1, 32, 160))
_ONE_AXIS = _Plan(Run(1, 5), Run(1, 18))
_MORE_AXES = _Plan(Run(1, 5), Run(1, 7))


def gains(form: LinearMap, kernel: Tensor, generator: torch.Generator) -> Tensor:
    """The gain of each piece. For a convolution it is an upper bound."""
    sizes = _largest_entries(kernel).clamp(min=1e-30)  # squares must not overflow
    found = largest_triplets(responses(kernel / sizes, form.angles), _plan(form).check, generator)
    return found.values.view(len(kernel), -1).amax(1) * sizes.flatten() * form.allowance


def within(
    form: LinearMap, kernel: Tensor, limits: Tensor, free: Tensor | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """A kernel whose pieces are within their limits, and the ratios to them that were last found.

    That is `kernel` itself if they all were. `free` masks the entries that may change.
    """
    is_exact = min(kernel.shape[1::2]) <= _plan(form).search.exact_up_to
    factors = _LARGEST_RATIO * limits.view(-1, 1, 1, 1) / _largest_entries(kernel)
    if (was_over := factors.flatten() < 1).any():
        kernel = kernel * factors.clamp(max=1)
    for _ in range(_MOST_ROUNDS):
        matrices = responses(kernel, form.angles)
        kernel, ratios = _round(form, matrices, limits, AIM * limits, free, generator)
        was_over |= ratios > 1
        worst = ratios.max().item()
        if is_exact and (worst <= 1 or (free is None and worst < 10)):  # else rounding may count
            return kernel, ratios
        if not worst > _AGAIN_ABOVE:
            break
    ratios = gains(form, kernel, generator) / limits
    if (is_over := (ratios > 1) | (was_over & (ratios > AIM))).any():
        kernel = kernel * (AIM / ratios).where(is_over, 1).view(-1, 1, 1, 1)
    return kernel, ratios


def roughly_within(
    form: LinearMap, kernel: Tensor, limits: Tensor, free: Tensor | None, generator: torch.Generator
) -> Tensor:
    """The kernel after one round of clipping to where `within` aims, for the gradient mapping."""
    angles, aims = form.angles, AIM * limits
    if angles is not None:
        order = torch.randperm(len(angles), generator=generator, device="cpu")
        angles = angles[order[:_PROBED_FREQUENCIES]]
    return _round(form, responses(kernel, angles), aims, aims, free, generator)[0]


def _round(
    form: LinearMap,
    matrices: Responses,
    limits: Tensor,
    aims: Tensor,
    free: Tensor | None,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """The kernel with the pieces that are over lowered to `aims`, and the ratios that it found."""
    found = largest_triplets(matrices, _plan(form).search, generator)
    values = found.values.unflatten(0, matrices.batch) * form.allowance
    ratios = values.amax((1, 2)) / limits
    if not (is_over := ratios > 1).any():
        return matrices.kernel, ratios
    excess = (values - aims[:, None, None]).relu().where(is_over[:, None, None], 0)
    if form.has_frequencies:
        excess += (_OVERSHOOT * excess).minimum(_MOST_OVERSHOOT * aims[:, None, None])
    return _descended(matrices, found, excess / form.allowance, free), ratios


def _descended(matrices: Responses, found: Triplets, excess: Tensor, free: Tensor | None) -> Tensor:
    """Polyak's step, since a kernel cannot change at one frequency alone.

    It goes to the nearest kernel at which the sum of the values, each weighted by its excess, has
    lost that excess. That is no further from any kernel within the limit. For a matrix with no
    mask, it lowers each value by exactly its excess.
    """
    over = slice(-max(1, int(excess.count_nonzero(-1).max())), None)
    left = found.left[:, over] * excess.flatten(0, 1)[:, over, None]
    slope = matrices.slope(left, found.right[:, over]).contiguous()
    slope = slope if free is None else slope.mul_(free)
    squares = torch.linalg.vector_norm(slope.flatten(2), dim=2).square().sum(1)
    steps = excess.square().sum((1, 2)) / squares.clamp(min=1e-30)
    return torch.addcmul(matrices.kernel, slope, -steps.view(-1, 1, 1, 1), out=slope)


def _largest_entries(kernel: Tensor) -> Tensor:
    dims = (1, 2, 3)
    return kernel.amax(dims, keepdim=True).maximum(-kernel.amin(dims, keepdim=True))


def _plan(form: LinearMap) -> _Plan:
    axes = sum(taps > 1 for taps in form.phase_taps)
    return {0: _MATRIX, 1: _ONE_AXIS}.get(axes, _MORE_AXES)
