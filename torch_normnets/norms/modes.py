"""What torch is doing with this call besides computing it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_traced() -> bool:
    """Whether the compiler, export, a `torch.func` transform or forward-mode AD follows it."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or forward_ad._current_level >= 0
    )


def is_exporting() -> bool:
    """Whether the graph must serve other sizes too, as for `torch.export` and `torch.jit.trace`.

    Before 2.7 torch does not tell export from compilation, and export is the stricter one.
    """
    exporting = getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)
    return exporting() or torch.jit.is_tracing()


def is_batched(grad: Tensor) -> bool:
    """Whether `grad` stands for many gradients, as in `jacobian(..., vectorize=True)`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(grad) or functorch.is_batchedtensor(grad)


def times_grad_(scratch: Tensor, grad: Tensor) -> Tensor:
    """`scratch * grad`, in place unless a batch of gradients would not fit there."""
    return scratch * grad if is_batched(grad) else scratch.mul_(grad)


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type)


def own_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Suspend autocast: with three digits, a tight triangle would break by a percent."""
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x) else nullcontext()
