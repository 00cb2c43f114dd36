"""Keeps tensors and their gradients in one memory layout, since mixed ones are not vectorised.

Each helper adds nothing to the autograd graph where it has nothing to do.
"""

from torch import Tensor


def difference(x: Tensor, y: Tensor, *, rectify: bool = False) -> Tensor:
    """`y - x` or its ReLU, arranged so that a broadcast argument's gradient is quick to sum."""
    broadcasts = (x.requires_grad or y.requires_grad) and x.shape != y.shape
    if broadcasts and x.ndim > 1 and _is_transposed(y):
        return difference(x.mT, y.mT, rectify=rectify).mT
    step = y + -x if broadcasts else y - x  # so the gradient is negated after the sum
    return step.relu_() if rectify else step


def in_memory_order(x: Tensor) -> tuple[Tensor, int]:
    """`x`, transposed if its points and not its features are adjacent; and the feature axis."""
    return (x.mT, -2) if _is_transposed(x) else (x, -1)


def features_last(x: Tensor, dim: int) -> Tensor:
    """Undo `in_memory_order`."""
    return x if dim == -1 else x.mT


def as_rows(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def _is_transposed(x: Tensor) -> bool:
    return x.ndim > 1 and x.stride(-2) == 1 < x.stride(-1)
