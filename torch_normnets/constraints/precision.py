"""How limits are kept in spite of rounding."""

import math

import torch
from torch import Tensor

_CHUNK = 2**18


def is_half(x: Tensor) -> bool:
    return x.element_size() < 4


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def measuring_dtype(x: Tensor) -> torch.dtype:
    return widest(x.device) if is_half(x) else x.dtype


def margin(x: Tensor) -> float:
    """The share by which to aim inside a limit, so that rounding to half precision stays inside."""
    return 0.55 * torch.finfo(x.dtype).eps if is_half(x) else 0.0


def inward(bound: float, toward: float, x: Tensor) -> float:
    """The nearest number to `bound`, on the side of `toward`, that half precision can hold."""
    if not is_half(x) or math.isinf(bound):
        return bound
    held = torch.tensor(bound, dtype=x.dtype, device="cpu")
    if (held.item() - bound) * (toward - bound) < 0:
        held = held.nextafter(torch.tensor(toward, dtype=x.dtype, device="cpu"))
    return held.item()


def norms(x: Tensor, p: float, dims: tuple[int, ...]) -> Tensor:
    """The p-norm over `dims`, which are kept. Half precision is measured in a wider type."""
    dtype = measuring_dtype(x)
    if x.numel() == 0 or not dims:
        return x.abs().sum(dims, keepdim=True, dtype=dtype) if dims else x.abs().to(dtype)
    if not x.is_cpu or type(x) not in (Tensor, torch.nn.Parameter) or is_vectorised(x, p, dims):
        return torch.linalg.vector_norm(x, p, dims, keepdim=True, dtype=dtype)

    # torch's other CPU kernels take one element at a time, at a twentieth of this speed.
    axis = max(range(x.ndim), key=lambda axis: (x.shape[axis] > 1, x.stride(axis)))
    chunks = (c.to(dtype) for c in x.split(max(1, _CHUNK * x.shape[axis] // x.numel()), axis))
    reduce = torch.amax if p == math.inf else torch.sum
    parts = [reduce(c * c if p == 2 else c.abs(), dims, keepdim=True) for c in chunks]
    total = parts[0] if len(parts) == 1 else reduce(torch.cat(parts, axis), dims, keepdim=True)
    return total.sqrt() if p == 2 else total


def is_vectorised(x: Tensor, p: float, dims: tuple[int, ...]) -> bool:
    """Whether `vector_norm` is both quick and exact for these norms on a CPU."""
    innermost = any(x.stride(dim) == 1 and x.shape[dim] > 1 for dim in dims)
    short = math.prod(x.shape[dim] for dim in dims) <= 2**16  # it does not sum pairwise
    return p == 2 and innermost and short and not is_half(x)
