"""Tensor operations in a step on a device that is not a CPU. The meta device gives exact counts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import parser, row, table
from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import MaxNorm, NormBudget, NormPenalty, Projection
from torch_normnets.constraints import Box, Sphere

CALLBACKS = {
    "MaxNorm": lambda: MaxNorm(1.0),
    "MaxNorm, per tensor": lambda: MaxNorm(1.0, per="tensor"),
    "MaxNorm, global": lambda: MaxNorm(1.0, per="global"),
    "Sphere": lambda: Projection(Sphere(1.0)),
    "Sphere, tangent=False": lambda: Projection(Sphere(1.0), tangent=False),
    "Box": lambda: Projection(Box(-1, 1)),
    "NormPenalty": lambda: NormPenalty(0.1),
    "NormBudget": lambda: NormBudget(1.0),
    "NormBudget, p = 1": lambda: NormBudget(1.0, p=1),
    "NormBudget, per unit": lambda: NormBudget(1.0, per="unit"),
    "NormBudget, lr=0.1": lambda: NormBudget(1.0, lr=0.1),
}


class Counter(TorchDispatchMode):
    """Views launch nothing. A `_foreach` call that broadcasts launches once for each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.count = self.largest = 0
        """The operations, and the entries of the largest new tensor."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "profiler" not in str(func):
            lists = [x for x in args if isinstance(x, list) and x and isinstance(x[0], Tensor)]
            forms = {tuple((x.shape, x.dtype) for x in tensors) for tensors in lists}
            self.count += len(lists[0]) if "_foreach" in str(func) and len(forms) > 1 else 1
            given = set(map(id, tree_leaves((args, kwargs))))
            made = [x for x in tree_leaves(result) if isinstance(x, Tensor) and id(x) not in given]
            self.largest = max([self.largest, *(x.numel() for x in made)])
        return result


class Still(torch.optim.AdamW):
    """An optimizer whose own step takes no operation."""

    def step(self, closure: None = None) -> None:
        pass


def counted(step: Callable[[], object], steps: Sequence[int] = range(2, 15)) -> Counter:
    """The busiest of these steps."""
    counters = []
    for _ in range(max(steps) + 1):
        with Counter() as counter:
            step()
        counters.append(counter)
    return max((counters[i] for i in steps), key=lambda counter: counter.count)


def of_callback(callback: object, model: nn.Module) -> Counter:
    optimizer = Still(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    with callback.attach(model, optimizer):
        return counted(optimizer.step, [1, 2])


def layers(count: int, device: str = "meta") -> nn.Module:
    return nn.ModuleList(nn.Linear(8 + i % 5, 4 + i % 7, device=device) for i in range(count))


def of_constraint(constraint: LagrangeConstraint, device: str = "meta") -> int:
    """Its call, the backward pass through it, and its step."""
    value = torch.zeros(constraint.limit.shape, device=device, requires_grad=True)
    one = torch.ones((), device=device)

    def step() -> None:
        torch.autograd.grad(constraint(value), value, one)
        constraint.step()

    return counted(step).count


def main(argv: Sequence[str] | None = None) -> None:
    sizes = (2, 4) if parser(__doc__).parse_args(argv).quick else (50, 150)
    table("Operations in a step, with AdamW", "callback", *(f"{n} weights" for n in sizes))
    for name, make in CALLBACKS.items():
        row(name, *(of_callback(make(), layers(n)).count for n in sizes))
    table("Operations of one LagrangeConstraint", "constraint", "operations")
    for options in ({"max_value": 1}, {"min_value": 1}, {"equals": 1}, {"max_value": [1, 2]}):
        row(options, of_constraint(LagrangeConstraint(**options)))


if __name__ == "__main__":
    main()
