"""What a `LagrangeConstraint` learns from its value's graph, as it is told of no optimizer."""

import traceback
import weakref
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS

from torch_normnets.constraints.weights.sharding import local

MOST_UNSTEPPED_CALLS = 1000
NOTHING_STEPS = (
    "This LagrangeConstraint is in the loss, but nothing steps its multiplier, so it has no "
    "effect. Add DualAscent() to the Trainer's callbacks, or call its step() after "
    "optimizer.step(). To step it more rarely, call step() once at the start."
)


def keep_zero_gradients(value: Tensor) -> None:
    """An absent entry gets no gradient, but if it is sum / count, that comes back as 0 / 0."""
    size = value.numel()

    def mend(inputs: Any, outputs: Any) -> Any:
        if outputs[0] is None or outputs[0].numel() > size:  # not part of the last reduction
            return None
        return tuple(x if x is None else x.nan_to_num(0, torch.inf, -torch.inf) for x in inputs)

    for node in islice(_nodes(value), 8 + 4 * min(size, 64)):
        if node.name().startswith("DivBackward"):
            node.register_hook(mend)


class Surroundings:
    """What a call in a plain loop shows of its weights and its optimizer. Copies start empty."""

    def __init__(self) -> None:
        self.weights: list[Tensor] = []
        self.line_search: LBFGS | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Surroundings, ()

    def look(self, value: Tensor) -> None:
        self.weights = self.weights or list(_leaves(value))
        self.line_search = _enclosing_line_search()

    def loss_size(self) -> Tensor | None:
        """In place of the loss: its change, to first order, if the weights were set to zero."""
        dense = (w for w in self.weights if type(w.grad) is Tensor and not w.grad.is_sparse)
        sizes = [w.flatten().dot(w.grad.flatten()).abs().float() for w in dense]  # type: ignore[union-attr]
        return sum((size.to(sizes[0].device) for size in sizes[1:]), sizes[0]) if sizes else None


class StepWatch:
    """Raises once the weights behind a value have moved three times, with no `step()` between."""

    def __init__(self) -> None:
        self._leaves: list[weakref.ref[Tensor]] = []
        self._seen: list[float] = []
        self._moves = self._calls = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StepWatch, ()

    def check(self, value: Tensor) -> None:
        if value.is_meta or _enclosing_line_search():
            return
        if not self._leaves:
            self._leaves = [*map(weakref.ref, islice(_leaves(value), 8))]
        alive = [local(x.detach()) for leaf in self._leaves if (x := leaf()) is not None]
        seen = [x.norm().item() for x in alive if x.untyped_storage().size()]  # FSDP frees them
        self._moves += len(seen) == len(self._seen) and seen != self._seen
        self._seen, self._calls = seen, self._calls + 1
        if self._moves >= 3 or self._calls > MOST_UNSTEPPED_CALLS:
            self._moves = self._calls = 0
            raise RuntimeError(NOTHING_STEPS)


def _nodes(value: Tensor) -> Iterator[Any]:
    """The nodes of its graph, the nearest first."""
    queue: list[Any] = [value.grad_fn]
    seen = {None}
    for node in queue:
        if node not in seen:
            seen.add(node)
            yield node
            queue += [following for following, _ in node.next_functions]


def _leaves(value: Tensor) -> Iterator[Tensor]:
    if value.grad_fn is None:
        return iter([value])
    return (node.variable for node in _nodes(value) if hasattr(node, "variable"))


def _enclosing_line_search() -> LBFGS | None:
    """The L-BFGS whose closure this call is in. It moves the weights many times in one step."""
    frames = (f for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "step")
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((owner for owner in owners if isinstance(owner, LBFGS)), None)
