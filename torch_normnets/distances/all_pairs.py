"""The table of distances between two sets of points, in bounded working memory."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_normnets.distances.blocks import Index, Piece, cover, fill, fill_recomputing
from torch_normnets.norms.reductions import is_traced

if TYPE_CHECKING:
    from torch_normnets.distances.base import Distance

BLOCK_NUMBERS = 2**21
"""Numbers in one intermediate tensor on a CPU, so that a few of them fit in its cache."""

ACCELERATOR_BLOCK_NUMBERS = 2**26
"""The same where each operation has a high fixed cost: on a GPU, or in a compiled graph."""

TILE_PAIRS = 2**20
"""Pairs that are searched at once for points that are too near to embed first."""

_ALL = slice(None)


def all_pairs(head: "Distance", x: Tensor, y: Tensor) -> Tensor:
    """`[B, N, F]` and `[B, M, F]` to `[B, N, M]`."""
    shape = (*x.shape[:2], y.shape[1])
    if is_traced() or 0 in shape:
        numbers = shape[0] * shape[2] * max(head.pair_width, head.in_features)
        return in_row_chunks(lambda rows: head(rows.unsqueeze(2), y.unsqueeze(1)), x, numbers)

    budget = ACCELERATOR_BLOCK_NUMBERS
    if x.is_cpu:
        budget = BLOCK_NUMBERS
        _keep_freed_blocks()
    pairs = math.prod(shape)
    paired_size = max(1, budget // max(head.pair_width, head.in_features))
    # Embedding first does not pay for a tiny table, and half precision has no digits to spare.
    tiny = pairs * head.pair_width * head.in_features <= budget
    if head._is_opaque() or (head._cancels() and (tiny or x.element_size() < 4)):
        if pairs <= paired_size:
            return head(x.unsqueeze(2), y.unsqueeze(1))
        size, inputs, plan = paired_size, [x, y], _paired_plan(head, shape, paired_size)
    else:
        size = max(1, budget // head._grid_width(x))
        if pairs <= size and not head._cancels():
            return head._grid(head._grid_side(x, x, left=True), head._grid_side(y, y, left=False))
        inputs, plan = _embedded_plan(head, x, y, size, paired_size)
    if pairs <= 4 * size or not torch.is_grad_enabled():
        return fill(shape, plan, inputs)
    return fill_recomputing(shape, plan, inputs, head)


@functools.cache
def _keep_freed_blocks() -> None:
    """Stop glibc from returning each block to the system, which makes the loop five times slower.

    It keeps twice the largest block that it has seen freed, up to 32 MiB. These pages are never
    touched, so they cost nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def in_row_chunks(fn: Callable[[Tensor], Tensor], x: Tensor, numbers_per_row: int) -> Tensor:
    """`fn(x)` over chunks of axis 1, in a form that the compiler and `torch.func` can trace."""
    if torch.compiler.is_exporting() or x.shape[1] * numbers_per_row <= ACCELERATOR_BLOCK_NUMBERS:
        return fn(x)
    chunks = x.split(max(1, ACCELERATOR_BLOCK_NUMBERS // numbers_per_row), dim=1)
    if is_traced() and not torch.compiler.is_compiling():  # torch.func has no checkpoints
        return torch.cat([fn(chunk) for chunk in chunks], dim=1)
    return torch.cat([checkpoint(fn, chunk, use_reentrant=False) for chunk in chunks], dim=1)


_Tiles = Iterator[tuple[Index, list[Piece]]]


def _paired_plan(head: "Distance", shape: tuple[int, ...], size: int) -> Callable[[], _Tiles]:
    """Broadcast the paired call, for heads that cannot be taken apart."""

    def block(x: Tensor, y: Tensor) -> Tensor:
        return head(x.unsqueeze(2), y.unsqueeze(1))

    def plan() -> _Tiles:
        for b, n, m in cover(shape, _block_shape(shape, size)):
            yield (b, n, m), [Piece(block, [(0, (b, n)), (1, (b, m))], (_ALL,))]

    return plan


def _embedded_plan(
    head: "Distance", x: Tensor, y: Tensor, size: int, paired_size: int
) -> tuple[list[Tensor], Callable[[], _Tiles]]:
    """Embed each point once. Where that cancels, the paired call redoes the near pairs."""
    shape = (*x.shape[:2], y.shape[1])
    centred_x, centred_y = x, y
    if head._cancels():
        centre = x.detach().nan_to_num(0, 0, 0).mean(1, keepdim=True)
        centred_x, centred_y = x - centre, y - centre
    rows = head._grid_side(x, centred_x, left=True)
    columns = head._grid_side(y, centred_y, left=False)
    inputs = [x.flatten(0, 1), y.flatten(0, 1), *rows, *columns]

    def block(*sides: Tensor) -> Tensor:
        return head._grid(list(sides[: len(rows)]), list(sides[len(rows) :]))

    def plan() -> _Tiles:
        for tile in cover(shape, _block_shape(shape, max(size, TILE_PAIRS))):
            pieces = []
            extent = [cut.stop - cut.start for cut in tile]
            for target in cover(extent, _block_shape(extent, size)):
                b, n, m = (
                    slice(outer.start + inner.start, outer.start + inner.stop)
                    for outer, inner in zip(tile, target, strict=True)
                )
                reads = [(b, n)] * len(rows) + [(b, m)] * len(columns)
                pieces.append(Piece(block, list(enumerate(reads, 2)), target))
            if head._cancels():
                b, n, m = tile
                near = _near_pairs(centred_x[b, n], centred_y[b, m])
                for chunk in near.split(paired_size) if len(near) else ():
                    k, i, j = chunk.unbind(1)
                    x_rows = (k + b.start) * shape[1] + i + n.start
                    y_rows = (k + b.start) * shape[2] + j + m.start
                    pieces.append(Piece(head, [(0, (x_rows,)), (1, (y_rows,))], (k, i, j)))
            yield tile, pieces

    return inputs, plan


@torch.no_grad()
def _near_pairs(x: Tensor, y: Tensor) -> Tensor:
    """Indices `[K, 3]` of the pairs with ‖y − x‖² ≤ (‖x‖² + ‖y‖²) / 128, or with a NaN.

    Embedding the other pairs before subtracting them costs at most one decimal digit.
    """
    x_part, y_part = ((side * side).sum(-1) * (127 / 256) for side in (x, y))
    margin = (x @ y.mT).sub_(y_part.unsqueeze(1))
    # Most rows have no near pair, and a maximum finds that much faster than a mask does.
    suspects = (~(margin.amax(-1) < x_part)).nonzero()
    if len(suspects) == 0:
        return suspects
    batch, row = suspects.unbind(1)
    found, column = (~(margin[batch, row] < x_part[batch, row, None])).nonzero().unbind(1)
    return torch.stack([batch[found], row[found], column], dim=1)


def _block_shape(shape: list[int] | tuple[int, ...], pairs: int) -> tuple[int, int, int]:
    """A block of at most `pairs` pairs: square if large, else wide, since rows are vectorised."""
    _, height, width = shape
    columns = min(width, pairs, max(256, math.isqrt(pairs), pairs // height))
    rows = min(height, pairs // columns)
    return pairs // (rows * columns), rows, columns
