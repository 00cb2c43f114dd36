"""Shallow copies of a head that hold other tensors, so that the head itself is never changed."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn


def tensors_of(head: nn.Module) -> Iterator[Tensor]:
    """Its parameters, its buffers, and the tensors that are plain attributes."""
    for module in head.modules():
        for table in (module._parameters, module._buffers, vars(module)):
            yield from (value for value in table.values() if isinstance(value, Tensor))


def replica(head: nn.Module, replace: Callable[[Tensor], Tensor] = lambda same: same) -> nn.Module:
    """A head with the same settings and hooks, and `replace(t)` for each `t` in `tensors_of`."""

    def replaced(table: dict) -> dict:
        return {k: replace(v) if isinstance(v, Tensor) else v for k, v in table.items()}

    twin = object.__new__(type(head))  # `copy` refuses a module with a parametrization
    vars(twin).update(
        replaced(vars(head)),
        _parameters=replaced(head._parameters),
        _buffers=replaced(head._buffers),
        _modules={
            name: None if child is None else replica(child, replace)
            for name, child in head._modules.items()
        },
    )
    return twin
