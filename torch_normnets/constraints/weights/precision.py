"""How limits are kept in spite of rounding, and without wide copies of whole tensors."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

CHUNK = 2**18
"""Entries that a CPU works on at once, so that temporaries stay in the cache."""


def is_half(x: Tensor) -> bool:
    return x.element_size() < 4


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def widened(x: Tensor, device: torch.device) -> Tensor:
    """`x` on `device` in its widest type. MPS cannot move and widen in one call."""
    return x.to(widest(device)).to(device) if x.is_cpu else x.to(device).to(widest(device))


def measuring_dtype(x: Tensor) -> torch.dtype:
    """CUDA reads half precision in place only into float32."""
    return (torch.float64 if x.is_cpu else torch.float32) if is_half(x) else x.dtype


def margin(x: Tensor) -> float:
    """The share by which to aim inside a limit, so that rounding to half precision stays inside."""
    return 0.55 * torch.finfo(x.dtype).eps if is_half(x) else 0.0


def inward(bounds: Tensor, toward: Tensor, dtype: torch.dtype) -> Tensor:
    """`bounds` in this type. Half precision rounds each to the side of `toward`."""
    held = bounds.to(dtype)
    if not is_half(held):
        return held
    is_outside = (held - bounds) * (toward - bounds) < 0
    return held.nextafter(toward.to(dtype)).where(is_outside, held)


def rounded_toward(exact: Tensor, center: Tensor) -> Tensor:
    """`exact` in the type of `center`. Half precision takes no entry further from it."""
    near = exact.to(center.dtype)
    if not is_half(center):
        return near
    is_further = (near.to(exact.dtype) - center).abs() > (exact - center).abs()
    return near.nextafter(center).where(is_further, near)


def at_least_single(x: Tensor) -> Tensor:
    return x.float() if is_half(x) else x


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def chunks(x: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching slices of `x` and of tensors that broadcast against it."""
    size = CHUNK if x.is_cpu else 16 * CHUNK
    if x.numel() <= size or not (x.is_cpu or is_half(x)):
        return iter([(x, *others)])
    axis = _outermost(x)
    step = max(1, size * x.shape[axis] // x.numel())
    return zip(*(y.expand_as(x).split(step, axis) for y in (x, *others)), strict=True)


def norms(x: Tensor, p: float, dims: tuple[int, ...]) -> Tensor:
    """The p-norm over `dims`, which are kept. Half precision is measured in a wider type."""
    dtype = measuring_dtype(x)
    if x.numel() == 0 or not dims:
        return x.abs().sum(dims, keepdim=True, dtype=dtype) if dims else x.abs().to(dtype)
    if is_direct(x, p, dims) or type(x) not in (Tensor, torch.nn.Parameter):
        return torch.linalg.vector_norm(x, p, dims, keepdim=True, dtype=dtype)
    if len(dims) > 1 and is_direct(x, p, dims[1:]):
        return norms(norms(x, p, dims[1:]), p, dims[:1])
    if p == 2:
        return dots(x, x, dims).sqrt()
    return _reduced(lambda a: a.to(dtype).abs(), torch.sum if p == 1 else torch.amax, dims, x)


def dots(x: Tensor, y: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The sum of x × y over `dims`, which are kept."""
    dtype = measuring_dtype(x)
    return _reduced(lambda a, b: a.to(dtype) * b, torch.sum, dims, x, y)


def is_direct(x: Tensor, p: float, dims: tuple[int, ...]) -> bool:
    """Whether `vector_norm` is quick and exact. Most CPU kernels take one entry at a time."""
    if not x.is_cpu or x.numel() == 0 or not dims:
        return x.numel() > 0 and bool(dims)
    innermost = any(x.stride(dim) == 1 and x.shape[dim] > 1 for dim in dims)
    short = math.prod(x.shape[dim] for dim in dims) <= 2**16  # it does not sum pairwise
    return p == 2 and innermost and short and not is_half(x)


def _reduced(
    term: Callable[..., Tensor], reduce: Callable[..., Tensor], dims: tuple[int, ...], *xs: Tensor
) -> Tensor:
    if not dims:
        return term(*xs)
    parts = [reduce(term(*chunk), dims, keepdim=True) for chunk in chunks(*xs)]
    if len(parts) == 1:
        return parts[0]
    return reduce(torch.cat(parts, _outermost(xs[0])), dims, keepdim=True)


def _outermost(x: Tensor) -> int:
    return max(range(x.ndim), key=lambda axis: (x.shape[axis] > 1, x.stride(axis)))
