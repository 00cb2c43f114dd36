"""Hooks around the step of an optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torch_normnets.constraints.precision import widest
from torch_normnets.constraints.sharding import on_this_rank, shard_count

Closure = Callable[[], Any]

never_compiled = torch._disable_dynamo
"""`torch.compiler.disable` without its slow import. A compiled step would trace numpy as torch."""


class StepHooks:
    """Calls `before` ahead of each step, and `after` once it is taken, until `remove` is called.

    `before` gets the step's closure, or None, and returns the closure to use. Both fire twice if
    the optimizer's class calls `super().step()`. As a context manager, it removes itself on exit.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        before: Callable[[Optimizer, Closure | None], Closure | None],
        after: Callable[[Optimizer], None],
    ) -> None:
        @never_compiled
        def pre_hook(stepping: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if len(args) > 1:  # the first is the optimizer
                return (args[0], before(stepping, args[1]), *args[2:]), kwargs
            closure = before(stepping, kwargs.get("closure"))
            return args, kwargs if closure is None else {**kwargs, "closure": closure}

        self._handles = [
            optimizer.register_step_pre_hook(pre_hook),
            optimizer.register_step_post_hook(never_compiled(lambda stepping, *_: after(stepping))),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "StepHooks":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def unwrapped(optimizer: Any) -> Optimizer:
    """The torch optimizer inside Lightning's, Fabric's or Accelerate's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Constraints hook into a torch.optim.Optimizer, but got {type(optimizer).__name__}."
        )
    return optimizer


def took_effect(optimizer: Optimizer) -> Tensor | bool:
    """False in a step that a fused optimizer skips because a gradient scaler overflowed."""
    found_inf = getattr(optimizer, "found_inf", None)
    return True if found_inf is None else found_inf.squeeze() == 0


def has_gradients(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


@torch.no_grad()
def squared_gradient(optimizer: Optimizer) -> Tensor | None:
    """A number whose mean over the ranks is the gradient's squared norm; None if there is none."""
    groups = optimizer.param_groups
    grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    if not grads:
        return None
    local = [g._values() if g.is_sparse else on_this_rank(g) for g in grads]
    device, norms = local[0].device, torch._foreach_norm(local)
    counts = map(shard_count, grads)
    scaled = [x if count == 1 else x * count**0.5 for x, count in zip(norms, counts, strict=True)]
    return torch.stack([x.to(device) for x in scaled]).to(widest(device)).square().sum()


def refuse_flat_shards(owner: str, *parts: object) -> None:
    """Raise if a strategy or a module is one of FSDP1 or DeepSpeed."""
    for part in parts:
        for thing in part.modules() if isinstance(part, nn.Module) else [part]:
            names = " ".join(base.__name__ for base in type(thing).__mro__)
            if "DeepSpeed" in names:
                reason = "DeepSpeed overwrites the weights from its own master copy"
            elif "FSDPStrategy" in names or "FullyShardedDataParallel" in names:
                reason = "FSDP1 flattens the weights into slices that have no hidden units"
            else:
                continue
            raise RuntimeError(
                f"{owner} cannot work under {type(thing).__name__}: {reason}. Use "
                '"ddp", "ddp_spawn", or ModelParallelStrategy with FSDP2.'
            )
