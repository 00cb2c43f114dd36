"""The length of a union of intervals."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_normnets.norms.reductions import is_traced


def union_length(starts: Tensor, ends: Tensor) -> Tensor:
    """The length of the union of [start, max(start, end)] over axis 0, for ascending `starts`.

    Between one start and the next, the union extends as far as any earlier interval reaches.
    `starts` broadcasts to `ends`, which may be overwritten.
    """
    if is_traced():
        gaps = _next(starts) - starts
        return (ends.cummax(0).values - starts).relu().clamp(max=gaps).sum(0)
    if starts.requires_grad or ends.requires_grad:
        return _UnionLength.apply(starts, ends)
    return _covered_(starts, _running_max_(ends))


def _next(starts: Tensor) -> Tensor:
    return torch.cat([starts[1:], torch.full_like(starts[:1], torch.inf)])


def _running_max_(x: Tensor) -> Tensor:
    """`x.cummax(0)`, which torch does not vectorise."""
    for before, after in pairwise(x.unbind()):
        after.clamp_min_(before)
    return x


def _covered_(starts: Tensor, reach: Tensor) -> Tensor:
    return reach.clamp_min_(starts).clamp_max_(_next(starts)).sub_(starts).sum(0)


class _UnionLength(Function):
    """The gradient is −1 for a start that opens a stretch, and 1 for an end that closes one."""

    @staticmethod
    def forward(ctx: Any, starts: Tensor, ends: Tensor) -> Tensor:
        reach = _running_max_(ends.clone())
        ctx.save_for_backward(starts.detach(), reach)
        return _covered_(starts, reach.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        starts, reach = ctx.saved_tensors

        def exceeds(a: Tensor, b: Tensor) -> Tensor:
            return (a - b).relu_().sign_()

        inside, continues = exceeds(reach, starts), exceeds(reach[:-1], starts[1:])
        opens, closes = inside.clone(), inside
        opens[1:].sub_(continues)
        closes[:-1].sub_(continues)
        # A stretch closes at the end that last extended the reach, so hand the mark back to it.
        stays = (reach[:-1] - reach[1:]).sign_().add_(1)
        rows, stay_rows = closes.unbind(), stays.unbind()
        for j in reversed(range(len(stay_rows))):
            rows[j].addcmul_(rows[j + 1], stay_rows[j])
        closes[1:].addcmul_(closes[1:], stays, value=-1)
        return -opens.mul_(grad).sum_to_size(starts.shape), closes.mul_(grad)
