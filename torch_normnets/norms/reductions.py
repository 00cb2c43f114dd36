"""Reductions over the feature axis, with gradients that are finite at zero and cheap.

torch's own versions build boolean masks in the backward pass, which costs several times the
arithmetic. The compiler and `torch.func` get torch's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


def is_traced() -> bool:
    """Whether the compiler, export or a `torch.func` transform is recording this call."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def largest(x: Tensor, dim: int = -1) -> Tensor:
    """`x.amax(dim)`. Ties share the gradient equally."""
    return _Largest.apply(x, dim) if x.requires_grad and not is_traced() else x.amax(dim)


def length(x: Tensor, dim: int = -1, *, rectify: bool = False, scratch: bool = False) -> Tensor:
    """The Euclidean length of `x`, or of `relu(x)`, along `dim`. The gradient at zero is zero.

    `scratch` says that `x` may be overwritten.
    """
    if is_traced():
        return torch.linalg.vector_norm(x.relu() if rectify else x, dim=dim)
    if x.dtype == torch.float16:  # squares would overflow from 256 up
        return length(x.float(), dim, rectify=rectify).half()
    return _Length.apply(x, dim, rectify) if x.requires_grad else _length(x, dim, rectify, scratch)


def sum_groups(x: Tensor, size: int) -> Tensor:
    """Sums of `size` consecutive features, in the memory layout of `x`."""
    groups = (x.shape[-1] // size, size)
    if x.ndim > 1 and x.stride(-2) == 1:
        return x.mT.unflatten(-2, groups).sum(-2).mT
    return x.unflatten(-1, groups).sum(-1)


def for_expansion(points: Tensor, *, left: bool) -> Tensor:
    """Rows `[..., S]` as float64 `[..., S + 2]`, so that left · right = ‖x‖² + ‖y‖² − 2x·y."""
    points = points.to(torch.float64, memory_format=torch.contiguous_format)
    squares = (points * points).sum(-1, keepdim=True)
    ones = torch.ones_like(squares)
    return torch.cat([-2 * points, squares, ones] if left else [points, ones, squares], -1)


def expanded_lengths(left: Tensor, right: Tensor) -> Tensor:
    """All lengths `[..., N, M]` between two results of `for_expansion`, as one matrix product.

    The expansion cancels half of the digits, so the result is float32.
    """
    squares = (left @ right.mT).float().relu_()
    return _Root.apply(squares) if squares.requires_grad else _root_(squares)


def can_expand(x: Tensor) -> bool:
    """Whether `expanded_lengths` is as exact as subtracting, for points like `x`."""
    return x.dtype == torch.float32 and not x.is_mps


def _root_(squares: Tensor) -> Tensor:
    # MKL's sqrt is not vectorised on AMD processors; this is, everywhere.
    return squares.rsqrt_().reciprocal_()


def _length(x: Tensor, dim: int, rectify: bool, scratch: bool) -> Tensor:
    if rectify:
        x = x.relu_() if scratch else x.relu()
    return _root_((x.mul_(x) if rectify or scratch else x * x).sum(dim))


def _over(grad: Tensor, lengths: Tensor) -> Tensor:
    """`grad / lengths`, and 0 where the length is 0."""
    nonzero = lengths.detach().sign()
    return grad * nonzero / (lengths + (1 - nonzero))


class _Largest(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        top = x.amax(dim)
        ctx.save_for_backward(x)
        ctx.dim, ctx.top = dim, top.unsqueeze(dim).clone()  # callers may overwrite the result
        return top

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        winners = (ctx.saved_tensors[0].detach() - ctx.top).sign_().add_(1)
        return winners.mul_(grad.unsqueeze(ctx.dim) / winners.sum(ctx.dim, keepdim=True)), None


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
            return x.relu().mul_(scale), None, None
        return (x.relu() if ctx.rectify else x) * scale, None, None


class _Root(Function):
    @staticmethod
    def forward(ctx: Any, squares: Tensor) -> Tensor:
        roots = _root_(squares.clone())
        ctx.save_for_backward(roots)
        return roots

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _over(grad, ctx.saved_tensors[0]) / 2
