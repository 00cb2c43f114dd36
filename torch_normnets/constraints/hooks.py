"""Hooks around the step of any optimizer, for the driver."""

import functools
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from torch_normnets.constraints.weights.layers import is_kind

Closure = Callable[[], Any]

never_compiled = torch._disable_dynamo
"""`torch.compiler.disable` without its slow import."""


def hook_into(
    optimizer: Optimizer,
    before: Callable[[Optimizer, Closure | None], Closure | None],
    after: Callable[[Optimizer], None],
) -> list[Callable[[], None]]:
    """Call `before` ahead of each step, and `after` once it is taken. Returns what undoes that.

    `before` gets the step's closure, or None, and returns the closure to use. Both fire twice if
    the optimizer's class calls `super().step()`.
    """

    @never_compiled
    def pre_hook(stepping: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 and callable(args[1]):  # the first is the optimizer
            return (args[0], before(stepping, args[1]), *args[2:]), kwargs
        closure = before(stepping, kwargs.get("closure"))
        return args, kwargs if closure is None else {**kwargs, "closure": closure}

    if not getattr(optimizer.step, "hooked", False):
        _enable_hooks(optimizer)
    post_hook = never_compiled(lambda stepping, *_: after(stepping))
    return [
        Optimizer.register_step_pre_hook(optimizer, pre_hook).remove,
        Optimizer.register_step_post_hook(optimizer, post_hook).remove,
    ]


def _enable_hooks(optimizer: Any) -> None:
    """Do for one wrapper, such as Lookahead, what the `Optimizer.__init__` that it skips would."""
    for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        vars(optimizer).setdefault(name, OrderedDict())
    step = optimizer.step
    unbound = functools.wraps(step.__func__ if hasattr(step, "__func__") else step)(
        lambda _, *args, **kwargs: step(*args, **kwargs)
    )
    hooked = Optimizer.profile_hook_step(unbound)
    hooked.hooked = True  # type: ignore[attr-defined]
    optimizer.step = MethodType(hooked, optimizer)


def is_making_state() -> bool:
    """Distributed checkpoints take a step on zero gradients, so that an optimizer has a state."""
    if "torch.distributed.checkpoint.state_dict" not in sys.modules:
        return False
    frames = islice(traceback.walk_stack(sys._getframe()), 16)
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)


def shield_curvature(optimizer: LBFGS) -> None:
    """Keep L-BFGS from reading a multiplier's move as curvature, which stalls it."""
    if optimizer.param_groups[0]["max_iter"] > 1:  # else it has no other source of curvature
        optimizer.state[parameters(optimizer)[0]]["t"] = 0.0


def unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside Lightning's, Fabric's or Accelerate's wrapper."""
    while is_kind(optimizer, "LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer"):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer) and not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"Constraints hook into a torch.optim.Optimizer, but got {type(optimizer).__name__}."
        )
    return optimizer


def family(optimizer: Optimizer) -> list[Optimizer]:
    """It, and the optimizers of the same weights inside it. SAM steps only an inner one."""
    inner = [x for x in vars(optimizer).values() if isinstance(x, Optimizer) and x is not optimizer]
    held = set(map(id, parameters(optimizer)))
    same = [x for x in inner if set(map(id, parameters(x))) == held]
    return [optimizer, *(member for x in same for member in family(x))]


def parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [p for group in optimizer.param_groups for p in group["params"]]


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
