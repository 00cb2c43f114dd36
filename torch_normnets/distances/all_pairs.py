"""The table of distances between two sets of points, in bounded working memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_normnets.distances.blocks import Index, Piece, cover, fill, fill_recomputing
from torch_normnets.distances.near_pairs import centred, near_pairs
from torch_normnets.norms.reductions import is_exporting, is_traced

if TYPE_CHECKING:
    from torch_normnets.distances.base import Distance

BLOCK_NUMBERS = 2**21
"""Numbers in one intermediate tensor on a CPU, so that a few of them fit in its cache."""

ACCELERATOR_BLOCK_NUMBERS = 2**26
"""The same where each operation has a high fixed cost: on a GPU, or in a compiled graph."""

TILE_PAIRS = 2**20
"""Pairs that are searched at once for points that are too near to embed first."""

EMBEDDED_NUMBERS = 2**24
"""Numbers in the embedded points. Larger sets go in parts, each embedded when it is needed."""

_PART_POINTS = 2048
_ALL = slice(None)


def all_pairs(head: "Distance", x: Tensor, y: Tensor) -> Tensor:
    """`[B, N, F]` and `[B, M, F]` to `[B, N, M]`."""
    shape = (*x.shape[:2], y.shape[1])
    if is_traced() or 0 in shape:
        numbers = shape[0] * shape[2] * max(head.pair_width, head.in_features)
        return in_row_chunks(lambda rows: head._traced_table(rows, y), x, numbers)

    budget = ACCELERATOR_BLOCK_NUMBERS
    if x.is_cpu:
        budget = BLOCK_NUMBERS
        _keep_freed_blocks()
    pairs = math.prod(shape)
    paired_size = max(1, budget // max(head.pair_width, head.in_features))
    # Embedding first does not pay for a tiny table, and half precision has no digits to spare.
    tiny = pairs <= paired_size // 32
    held = max(2, EMBEDDED_NUMBERS // head.pair_width)
    if head._is_opaque() or (head._cancels() and (tiny or x.element_size() < 4)):
        if pairs <= paired_size:
            return head._broadcast(x, y)
        size, inputs = paired_size, [x, y]
        plan = _plan_of(head._broadcast, shape, _block_shape(shape, size))
    elif head._cancels() and shape[0] * (shape[1] + shape[2]) > held:
        rows, columns = (min(side, held // 2, _PART_POINTS) for side in shape[1:])
        size, inputs = 0, [x, y]
        part = (held // (rows + columns), rows, columns)
        plan = _plan_of(functools.partial(all_pairs, head), shape, part)
    else:
        size, grid = max(1, budget // head._grid_width(x)), _Embedded(head, x, y, paired_size)
        if pairs <= size and (table := grid.at_once()) is not None:
            return table
        inputs, plan = grid.inputs(), functools.partial(grid.plan, size)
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
    if is_exporting() or x.shape[1] * numbers_per_row <= ACCELERATOR_BLOCK_NUMBERS:
        return fn(x)
    chunks = x.split(max(1, ACCELERATOR_BLOCK_NUMBERS // numbers_per_row), dim=1)
    if is_traced() and not torch.compiler.is_compiling():  # torch.func has no checkpoints
        return torch.cat([fn(chunk) for chunk in chunks], dim=1)
    return torch.cat([checkpoint(fn, chunk, use_reentrant=False) for chunk in chunks], dim=1)


_Tiles = Iterator[tuple[Index, list[Piece]]]


def _plan_of(
    table: Callable[[Tensor, Tensor], Tensor], shape: Sequence[int], block: Sequence[int]
) -> Callable[[], _Tiles]:
    """Call `table` on blocks of the points themselves."""

    def plan() -> _Tiles:
        for b, n, m in cover(shape, block):
            yield (b, n, m), [Piece(table, [(0, (b, n)), (1, (b, m))], (_ALL,))]

    return plan


class _Embedded:
    """Embeds each point once. Where that cancels, the paired call redoes the near pairs."""

    def __init__(self, head: "Distance", x: Tensor, y: Tensor, paired_size: int) -> None:
        self.head, self.x, self.y, self.paired_size = head, x, y, paired_size
        self.centred: Sequence[Tensor] = (x, y)
        embedded: Sequence[Tensor] = (x, y)
        if head._cancels():
            points, sizes = x if y is x else torch.cat([x, y], 1), [x.shape[1], y.shape[1]]
            moved = centred(points)
            self.centred, embedded = (
                (both, both) if y is x else both.split_with_sizes(sizes, 1)
                for both in (moved, head.embed(moved if head._is_linear else points))
            )
        self.rows = head._grid_side(embedded[0], self.centred[0], left=True)
        self.columns = head._grid_side(embedded[1], self.centred[1], left=False)

    def at_once(self) -> Tensor | None:
        """The table as one block, unless too many pairs need to be redone."""
        near = near_pairs(*self.centred) if self.head._cancels() else None
        if near is None or len(near) == 0:
            return self.head._grid(self.rows, self.columns)
        if len(near) > self.paired_size:
            return None
        k, i, j = near.unbind(1)
        redone = self.head(self.x[k, i], self.y[k, j])
        return self.head._grid(self.rows, self.columns).index_put((k, i, j), redone)

    def inputs(self) -> list[Tensor]:
        return [self.x.flatten(0, 1), self.y.flatten(0, 1), *self.rows, *self.columns]

    def plan(self, size: int) -> _Tiles:
        shape = (*self.x.shape[:2], self.y.shape[1])
        for tile in cover(shape, _block_shape(shape, max(size, TILE_PAIRS))):
            yield tile, [*self._blocks(tile, size), *self._repairs(tile)]

    def _blocks(self, tile: Sequence[slice], size: int) -> Iterator[Piece]:
        extent = [cut.stop - cut.start for cut in tile]
        for target in cover(extent, _block_shape(extent, size)):
            b, n, m = (
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(tile, target, strict=True)
            )
            reads = [(b, n)] * len(self.rows) + [(b, m)] * len(self.columns)
            yield Piece(self._block, list(enumerate(reads, 2)), target)

    def _block(self, *sides: Tensor) -> Tensor:
        return self.head._grid(sides[: len(self.rows)], sides[len(self.rows) :])

    def _repairs(self, tile: Sequence[slice]) -> Iterator[Piece]:
        if not self.head._cancels():
            return
        b, n, m = tile
        near = near_pairs(self.centred[0][b, n], self.centred[1][b, m])
        for chunk in near.split(self.paired_size) if len(near) else ():
            k, i, j = chunk.unbind(1)
            x_rows = (k + b.start) * self.x.shape[1] + i + n.start
            y_rows = (k + b.start) * self.y.shape[1] + j + m.start
            yield Piece(self.head, [(0, (x_rows,)), (1, (y_rows,))], (k, i, j))


def _block_shape(shape: Sequence[int], pairs: int) -> tuple[int, int, int]:
    """A block of at most `pairs` pairs: square if large, else wide, since rows are vectorised."""
    _, height, width = shape
    columns = min(width, pairs, max(min(512, pairs // 16), math.isqrt(pairs), pairs // height))
    rows = min(height, pairs // columns)
    return pairs // (rows * columns), rows, columns
