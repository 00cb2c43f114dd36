"""Reductions over the feature axis, with gradients that are finite at zero and cheap.

torch's own versions build boolean masks in the backward pass, which on a CPU costs several times
the arithmetic. Small tensors, other devices, the compiler and `torch.func` get torch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torch_normnets.norms.modes import is_traced, times_grad_

SMALL = 2**13
"""Up to this many numbers, calls from Python cost more than slow kernels do."""


def indicator(compare: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """`compare(a, b)` as 0 or 1 in the type and shape of `a`. Unlike a mask, that is vectorised."""
    return compare(a.detach(), b.detach(), out=torch.empty_like(a))


def largest(x: Tensor, dim: int = -1) -> Tensor:
    """`x.amax(dim)`. Ties share the gradient equally."""
    return _extreme(torch.amax, x, dim)


def smallest(x: Tensor, dim: int = -1) -> Tensor:
    """`x.amin(dim)`. Ties share the gradient equally."""
    return _extreme(torch.amin, x, dim)


def length(x: Tensor, dim: int = -1, *, rectify: bool = False, scratch: bool = False) -> Tensor:
    """The Euclidean length of `x`, or of `relu(x)`, along `dim`. The gradient at zero is zero.

    `scratch` says that `x` may be overwritten.
    """
    if _suits_torch(x):
        return torch.linalg.vector_norm(x.relu() if rectify else x, dim=dim)
    if x.dtype == torch.float16:  # squares would overflow from 256 up
        return length(x.float(), dim, rectify=rectify).half()
    return _Length.apply(x, dim, rectify) if x.requires_grad else _length(x, dim, rectify, scratch)


def root(squares: Tensor) -> Tensor:
    """The square root of `relu(squares)`, which it may overwrite. The gradient at zero is zero."""
    return _Root.apply(squares) if squares.requires_grad else _root_(squares.relu_())


def _suits_torch(x: Tensor) -> bool:
    return is_traced() or not x.is_cpu or x.numel() <= SMALL


def _extreme(reduce: Callable[..., Tensor], x: Tensor, dim: int) -> Tensor:
    is_ours = x.requires_grad and not _suits_torch(x)
    return _Extreme.apply(x, dim, reduce) if is_ours else reduce(x, dim)


def _root_(squares: Tensor) -> Tensor:
    # MKL's sqrt is not vectorised on AMD processors; this is, everywhere.
    return squares.rsqrt_().reciprocal_()


def _length(x: Tensor, dim: int, rectify: bool, scratch: bool) -> Tensor:
    if rectify:
        x = x.relu_() if scratch else x.relu()
    return _root_((x.mul_(x) if rectify or scratch else x * x).sum(dim))


def _over(grad: Tensor, lengths: Tensor) -> Tensor:
    """`grad / lengths`, and 0 where the length is 0."""
    if torch.is_grad_enabled():
        return grad / lengths.masked_fill(lengths == 0, torch.inf)
    return times_grad_(lengths.reciprocal().nan_to_num_(torch.nan, posinf=0), grad)


class _Extreme(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, reduce: Callable[..., Tensor]) -> Tensor:
        value = reduce(x, dim)
        ctx.save_for_backward(x)
        ctx.dim, ctx.value = dim, value.unsqueeze(dim).clone()  # callers may overwrite the result
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        winners = indicator(torch.eq, ctx.saved_tensors[0], ctx.value)
        share = grad.unsqueeze(ctx.dim) / winners.sum(ctx.dim, keepdim=True)
        return times_grad_(winners, share), None, None


class _Length(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, rectify: bool) -> Tensor:
        lengths = _length(x, dim, rectify, scratch=False)
        ctx.save_for_backward(x, lengths)
        ctx.dim, ctx.rectify = dim, rectify
        return lengths

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, lengths = ctx.saved_tensors
        scale = _over(grad, lengths).unsqueeze(ctx.dim)
        if ctx.rectify and not torch.is_grad_enabled():
            return times_grad_(x.relu(), scale), None, None
        return (x.relu() if ctx.rectify else x) * scale, None, None


class _Root(Function):
    @staticmethod
    def forward(ctx: Any, squares: Tensor) -> Tensor:
        roots = _root_(squares.relu())
        ctx.save_for_backward(roots)
        return roots

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _over(grad, ctx.saved_tensors[0]).mul_(0.5)
