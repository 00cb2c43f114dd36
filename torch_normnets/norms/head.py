"""What norms and distances share: the options, the guarantees and the checks of their input."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.norms.pooling import Pooling, PoolingKind


class Head(nn.Module):
    """The base of `Norm` and `Distance`."""

    axioms: frozenset[str]
    """What the pooled components guarantee, before `symmetric` and `definite` add to it."""

    pair_width: int
    """About how many numbers `components` holds for each pair. It sets the size of blocks."""

    def __init__(
        self,
        in_features: int,
        *,
        components: int = 1,
        pooling: PoolingKind = "sum",
        symmetric: bool = False,
        definite: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = arguments.count("in_features", in_features)
        self.num_components = arguments.count("components", components)
        self.symmetric = arguments.one_of("symmetric", symmetric, (False, True))
        self.definite = arguments.one_of("definite", definite, (False, True))
        self.pair_width = max(in_features, components)
        self.pooling = Pooling(pooling, components, device=device, dtype=dtype)
        if definite:
            self.raw_floor = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        Head.reset_parameters(self)

    @property
    def guarantees(self) -> frozenset[str]:
        """The axioms that hold for every value of the parameters."""
        options = {"symmetric": self.symmetric, "definite": self.definite}
        return self.axioms | {name for name, chosen in options.items() if chosen}

    def reset_parameters(self) -> None:
        self.pooling.reset_parameters()
        if self.definite:
            nn.init.constant_(self.raw_floor, -5.0)

    def extra_repr(self) -> str:
        return f"{self.in_features}, symmetric={self.symmetric}, definite={self.definite}"

    def _with_options(
        self, forth: Tensor, back: Callable[[], Tensor], euclidean: Callable[[], Tensor]
    ) -> Tensor:
        """Add the way back to be symmetric, and a share of the Euclidean length to be definite."""
        value = forth
        if self.symmetric and "symmetric" not in self.axioms:
            value = value + back()
        if self.definite:
            least = max(1e-12, torch.finfo(value.dtype).tiny)  # softplus can underflow to 0
            value = value + (nn.functional.softplus(self.raw_floor) + least).squeeze() * euclidean()
        return value

    def _checked(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"{type(self).__name__} takes floating-point tensors, but got {found}. "
                "Convert with torch.as_tensor(x).float()."
            )
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"{type(self).__name__} has in_features={self.in_features}, but got an input of "
                f"shape {list(x.shape)}. Put {self.in_features} features on the last axis."
            )
        if _is_autocast(x):
            fallback = torch.promote_types(x.dtype, torch.float32)
            return x.to(next((p.dtype for p in self.parameters()), fallback))
        return x


def own_precision(x: Tensor) -> AbstractContextManager[Any]:
    """Suspend autocast: with three digits, a tight triangle would break by a percent."""
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else nullcontext()


def is_customised(head: nn.Module, base: type[nn.Module]) -> bool:
    """Whether a call to `head` may do more than `base.forward`, so that it must not be bypassed."""
    hooked = bool(head._forward_hooks or head._forward_pre_hooks)
    return hooked or type(head).forward is not base.forward


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
