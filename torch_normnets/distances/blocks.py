"""Fill a large table piece by piece, and recompute each piece in the backward pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.utils.stateless import _reparametrize_module

from torch_normnets.norms.head import own_precision

Index = tuple[slice, ...] | tuple[Tensor, ...]


@dataclass(frozen=True)
class Piece:
    """`tile[target] = compute(*(inputs[i][index] for i, index in reads))`."""

    compute: Callable[..., Tensor]
    reads: Sequence[tuple[int, Index]]
    target: Index


Tiles = Iterator[tuple[Index, Sequence[Piece]]]
Plan = Callable[[], Tiles]
"""Yields each tile of the table with its pieces.

Pieces whose targets are slices cover the tile once. Pieces whose targets are tensors of indices
come after them, and overwrite those entries.
"""


def fill(
    shape: Sequence[int], plan: Plan, inputs: Sequence[Tensor], module: nn.Module, recompute: bool
) -> Tensor:
    """Run the plan, whose pieces may use the parameters of `module`.

    With `recompute`, autograd keeps only the inputs, and not the pieces' intermediate values.
    """
    if recompute and torch.is_grad_enabled():
        named = dict(module.named_parameters())
        return _Recompute.apply(shape, plan, module, tuple(named), *inputs, *named.values())
    table = inputs[0].new_empty(shape)
    for tile, pieces in plan():
        for piece in pieces:
            table[tile][piece.target] = piece.compute(*(inputs[i][at] for i, at in piece.reads))
    return table


def cover(shape: Sequence[int], block: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` with near-equal blocks of at most the size `block`."""

    def cuts(size: int, most: int) -> list[slice]:
        parts = -(-size // most)
        return [slice(size * i // parts, size * (i + 1) // parts) for i in range(parts)]

    return product(*map(cuts, shape, block))


def block_shape(shape: Sequence[int], pairs: int) -> tuple[int, int, int]:
    """A block of at most `pairs` pairs: square if large, else wide, since rows are vectorised."""
    _, height, width = shape
    columns = min(width, pairs, max(min(512, pairs // 16), math.isqrt(pairs), pairs // height))
    rows = min(height, pairs // columns)
    return pairs // (rows * columns), rows, columns


class _Recompute(Function):
    @staticmethod
    def forward(
        ctx: Any,
        shape: Sequence[int],
        plan: Plan,
        module: nn.Module,
        names: tuple[str, ...],
        *tensors: Tensor,
    ) -> Tensor:
        ctx.plan, ctx.module, ctx.names = plan, module, names
        ctx.save_for_backward(*tensors)
        return fill(shape, plan, [tensor.detach() for tensor in tensors], module, recompute=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums = _GradientSums(ctx.saved_tensors, len(ctx.names))
        parameters = dict(zip(ctx.names, sums.parameters, strict=True))
        # The module may hold other parameters by now, as it does after `functional_call`.
        with _reparametrize_module(ctx.module, parameters, tie_weights=True), own_precision(grad):
            for tile, pieces in ctx.plan():
                tile_grad = grad[tile].clone(memory_format=torch.contiguous_format)
                for piece in reversed(pieces):
                    sums.add(piece, tile_grad[piece.target])
                    if isinstance(piece.target[0], Tensor):  # it overwrote these entries
                        tile_grad[piece.target] = 0
        return (None, None, None, None, *sums.totals)


class _GradientSums:
    """Sums the gradients of pieces, for some inputs and the parameters that follow them."""

    def __init__(self, tensors: Sequence[Tensor], parameters: int) -> None:
        self._twice = torch.is_grad_enabled()
        # Aliases keep users' hooks from firing for each piece, and gradients from taking a short
        # cut between two inputs of which one was computed from the other.
        self._tensors = [
            t.view_as(t) if self._twice else t.detach().requires_grad_(t.requires_grad)
            for t in tensors
        ]
        self._inputs = len(tensors) - parameters
        self.parameters = self._tensors[self._inputs :]
        self.totals: list[Tensor | None] = [None] * len(tensors)

    def add(self, piece: Piece, grad: Tensor) -> None:
        with torch.enable_grad():
            read = [self._tensors[i][at] for i, at in piece.reads]
            # Not as `grad_outputs`, which would make torch import sympy.
            total = (piece.compute(*read) * grad).sum()
        if not total.requires_grad:
            return
        places = [*piece.reads, *((i, ()) for i in range(self._inputs, len(self._tensors)))]
        sources = zip(places, read + self.parameters, strict=True)
        wanted = [(place, source) for place, source in sources if source.requires_grad]
        parts = torch.autograd.grad(
            total, [source for _, source in wanted], create_graph=self._twice, allow_unused=True
        )
        for ((i, at), _), part in zip(wanted, parts, strict=True):
            if part is not None:
                self._add_at(i, at, part)

    def _add_at(self, i: int, at: Index, part: Tensor) -> None:
        total = self.totals[i]
        if total is None:
            total = self.totals[i] = torch.zeros_like(self._tensors[i])
        if at and isinstance(at[0], Tensor):
            total.index_add_(0, at[0], part)
        else:
            total[at].add_(part)
