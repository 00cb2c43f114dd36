"""Differentiate a large table in bounded memory, by computing each piece again."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.utils.checkpoint import get_device_states, set_device_states

from torch_normnets.all_pairs.blocks import Piece, Plan, Where, fill
from torch_normnets.all_pairs.kernel import Kernel
from torch_normnets.all_pairs.replica import replica, tensors_of
from torch_normnets.norms.modes import is_batched, own_precision


def fill_and_recompute(
    shape: Sequence[int], plan: Plan, inputs: Sequence[Tensor], kernel: Kernel, points: Tensor
) -> Tensor:
    """`fill`, for which autograd keeps only the inputs. `points` are some for the head."""
    if not torch.is_grad_enabled():
        return fill(shape, plan, inputs, kernel)
    held, captured = _weights_in_use(kernel, points)
    return _Recompute.apply(shape, plan, kernel, len(inputs), len(held), *inputs, *held, *captured)


def _weights_in_use(kernel: Kernel, points: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors besides the points that need a gradient, found by a trial on two pairs.

    First those that the head holds, then the leaves that it reaches in any other way, such as
    through a closure.
    """
    held = {id(t): t for t in tensors_of(kernel.head) if t.requires_grad}
    aliases = {key: t.detach().requires_grad_() for key, t in held.items()}
    trial, sample = replica(kernel.head, lambda t: aliases.get(id(t), t)), points.detach()[:1, :2]
    before = _RandomState(points)
    leaves = _leaves(kernel.on(trial).paired().block([sample], [sample]))
    if before.has_advanced():
        before.restore()
    used = {key for key, alias in aliases.items() if leaves.pop(id(alias), None) is not None}
    # A parameter counts even if this trial missed it. Another tensor may be a stale result.
    return [t for key, t in held.items() if t.is_leaf or key in used], [*leaves.values()]


def _leaves(result: Tensor) -> dict[int, Tensor]:
    nodes: list[Any] = [result.grad_fn]
    seen, leaves = set(), {}
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves[id(node.variable)] = node.variable
    return leaves


class _RandomState:
    """The state of torch's generators now, so that dropout can draw the same masks again."""

    def __init__(self, like: Tensor) -> None:
        self._like, self._cpu = like.new_empty(0), torch.get_rng_state()
        self._devices, self._states = get_device_states(like)

    def has_advanced(self) -> bool:
        now = _RandomState(self._like)
        return not all(map(torch.equal, [self._cpu, *self._states], [now._cpu, *now._states]))

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._devices:
            set_device_states(self._devices, self._states, device_type=self._like.device.type)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        now = _RandomState(self._like)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class _Recompute(Function):
    @staticmethod
    def forward(
        ctx: Any,
        shape: Sequence[int],
        plan: Plan,
        kernel: Kernel,
        inputs: int,
        held: int,
        *tensors: Tensor,
    ) -> Tensor:
        # The head may hold other parameters by the backward pass, as after `functional_call`.
        ctx.kernel, ctx.plan, ctx.inputs = kernel.on(replica(kernel.head)), plan, inputs
        ctx.held, ctx.captured = tensors[inputs : inputs + held], tensors[inputs + held :]
        ctx.save_for_backward(*tensors)
        before = _RandomState(tensors[0])
        table = fill(shape, plan, [tensor.detach() for tensor in tensors[:inputs]], kernel)
        # The generators belong to all threads, so they are left alone unless the head draws.
        ctx.replayed = before.replayed if before.has_advanced() else nullcontext
        return table

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Aliases keep users' hooks from firing for each piece, and gradients from taking a short
        # cut between two tensors of which one was computed from the other.
        aliases = [
            t.view_as(t) if torch.is_grad_enabled() else t.detach().requires_grad_(t.requires_grad)
            for t in ctx.saved_tensors[: ctx.inputs + len(ctx.held)]
        ]
        weights = dict(zip(map(id, ctx.held), aliases[ctx.inputs :], strict=True))
        kernel = ctx.kernel.on(replica(ctx.kernel.head, lambda t: weights.get(id(t), t)))
        sums = _GradientSums(kernel, [*aliases, *ctx.captured], ctx.inputs, bool(ctx.captured))
        with ctx.replayed(), own_precision(aliases[0]):
            if is_batched(grad):  # such a Jacobian is larger than all that autograd would keep
                sums.add_whole(ctx.plan, grad)
            else:
                for tile, pieces in ctx.plan():
                    sums.add_tile(pieces, grad[tile])
        return (None,) * 5 + tuple(sums.totals)


class _GradientSums:
    """Sums the gradients of pieces, for some inputs and the weights that follow them."""

    def __init__(self, kernel: Kernel, tensors: list[Tensor], inputs: int, retain: bool) -> None:
        self._kernel, self._tensors, self._inputs = kernel, tensors, inputs
        self._twice = torch.is_grad_enabled()
        self._retain = retain or self._twice  # every piece passes through a captured tensor's graph
        self.totals: list[Tensor | None] = [None] * len(tensors)

    def add_tile(self, pieces: Sequence[Piece], grad: Tensor) -> None:
        visible = grad.clone(memory_format=torch.contiguous_format)
        for piece in pieces:
            if isinstance(piece.target[0], Tensor):
                visible[piece.target] = 0
        for piece in pieces:  # in the order of the forward pass, for the same random numbers
            overwrites = isinstance(piece.target[0], Tensor)
            self._add_piece(piece, (grad if overwrites else visible)[piece.target])

    def add_whole(self, plan: Plan, grad: Tensor) -> None:
        with torch.enable_grad():
            table = fill(grad.shape, plan, self._tensors, self._kernel)
        self.totals = self._gradients(table, self._tensors, grad)

    def _add_piece(self, piece: Piece, grad: Tensor) -> None:
        with torch.enable_grad():
            read = [self._tensors[i][where] for i, where in piece.reads]
            # Not as `grad_outputs`, which would make torch import sympy.
            total = (piece.compute(self._kernel, *read) * grad).sum()
        places = [*piece.reads, *((i, ()) for i in range(self._inputs, len(self._tensors)))]
        parts = self._gradients(total, read + self._tensors[self._inputs :], None)
        for (i, where), part in zip(places, parts, strict=True):
            if part is not None:
                self._add_at(i, where, part)

    def _gradients(
        self, result: Tensor, sources: list[Tensor], grad: Tensor | None
    ) -> list[Tensor | None]:
        if not result.requires_grad:
            return [None] * len(sources)
        wanted = [source for source in sources if source.requires_grad]
        parts = iter(
            torch.autograd.grad(result, wanted, grad, self._retain, self._twice, allow_unused=True)
        )
        return [next(parts) if source.requires_grad else None for source in sources]

    def _add_at(self, i: int, where: Where, part: Tensor) -> None:
        total = self.totals[i]
        if total is None:
            total = self.totals[i] = torch.zeros_like(self._tensors[i])
        if where and isinstance(where[0], Tensor):
            total.index_add_(0, where[0], part)
        else:
            total[where].add_(part)
