"""The length of a union of intervals."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_normnets.norms.modes import is_traced, times_grad_
from torch_normnets.norms.reductions import indicator


def union_length(starts: Tensor, ends: Tensor) -> Tensor:
    """The length of the union of [start, max(start, end)] over axis 0, for ascending `starts`.

    Between one start and the next, the union extends as far as any earlier interval reaches.
    `starts` broadcasts to `ends`, which may be overwritten.
    """
    if is_traced():  # unrolled, so that the compiler makes one loop of it
        reach, total = starts[0], torch.zeros_like(ends[0])
        for start, end in zip(starts.unbind(), ends.unbind(), strict=True):
            reach = reach.maximum(start)
            total, reach = total + (end - reach).relu(), reach.maximum(end)
        return total
    if starts.requires_grad or ends.requires_grad:
        return _UnionLength.apply(starts, ends)
    return _covered_(starts, _running_max_(ends).clamp_min_(starts))


def _next(starts: Tensor) -> Tensor:
    return torch.cat([starts[1:], torch.full_like(starts[:1], torch.inf)])


def _running_max_(x: Tensor) -> Tensor:
    """`x.cummax(0)`, which torch does not vectorise."""
    for before, after in pairwise(x.unbind()):
        after.clamp_min_(before)
    return x


def _covered_(starts: Tensor, reach: Tensor) -> Tensor:
    """`reach` is at least `starts`."""
    return reach.clamp_max_(_next(starts)).sub_(starts).sum(0)


class _UnionLength(Function):
    """The gradient is −1 for a start that opens a stretch, and 1 for an end that closes one."""

    @staticmethod
    def forward(ctx: Any, starts: Tensor, ends: Tensor) -> Tensor:
        reach = _running_max_(ends.detach())
        ctx.save_for_backward(starts.detach(), reach)
        return _covered_(starts, reach.clamp(min=starts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        starts, reach = ctx.saved_tensors
        closes = indicator(torch.gt, reach, starts)
        continues = indicator(torch.gt, reach[:-1], starts[1:])
        opens = torch.empty_like(closes)
        opens[0] = closes[0]
        torch.sub(closes[1:], continues, out=opens[1:])
        closes[:-1].sub_(continues)
        # A stretch closes at the end that last extended the reach, so hand the mark back to it.
        stays = torch.eq(reach[:-1], reach[1:], out=continues)
        rows, stay_rows = closes.unbind(), stays.unbind()
        for j in reversed(range(len(stay_rows))):
            rows[j].addcmul_(rows[j + 1], stay_rows[j])
        closes[1:].addcmul_(closes[1:], stays, value=-1)
        grad = grad.contiguous()
        return -times_grad_(opens, grad).sum_to_size(starts.shape), times_grad_(closes, grad)
