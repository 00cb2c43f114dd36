"""Two sets of points that are embedded once, and the pieces of their table."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_normnets.all_pairs.blocks import Piece, Tiles, block_shape, cover, pairs_in_block
from torch_normnets.all_pairs.kernel import Kernel
from torch_normnets.all_pairs.near_pairs import centred, near_pairs

TILE_PAIRS = 2**20
"""Pairs that are searched at once for points that are too near to embed first."""


class EmbeddedSets:
    """Where embedding first cancels, the paired call redoes near pairs, `paired_size` at a time."""

    def __init__(self, kernel: Kernel, x: Tensor, y: Tensor) -> None:
        self.kernel, self.x, self.y = kernel, x, y
        self.paired_size = pairs_in_block(kernel.paired_width, x)
        self.centred: Sequence[Tensor] = (x, y)
        embedded: Sequence[Tensor] = (x, y)
        if kernel.cancels:
            points, sizes = x if y is x else torch.cat([x, y], 1), [x.shape[1], y.shape[1]]
            moved = centred(points)
            self.centred, embedded = (
                (both, both) if y is x else both.split_with_sizes(sizes, 1)
                for both in (moved, kernel.embed(points, moved))
            )
        self.rows = kernel.prepare(embedded[0], self.centred[0], as_rows=True)
        self.columns = kernel.prepare(embedded[1], self.centred[1], as_rows=False)

    def at_once(self) -> Tensor | None:
        """The table as one block, unless too many pairs need to be redone."""
        near = near_pairs(*self.centred) if self.kernel.cancels else None
        if near is None or len(near) == 0:
            return self.kernel.block(self.rows, self.columns)
        if len(near) > self.paired_size:
            return None
        k, i, j = near.unbind(1)
        redone = self.kernel.head(self.x[k, i], self.y[k, j])
        return self.kernel.block(self.rows, self.columns).index_put((k, i, j), redone)

    def inputs(self) -> list[Tensor]:
        return [self.x.flatten(0, 1), self.y.flatten(0, 1), *self.rows, *self.columns]

    def plan(self, size: int) -> Tiles:
        shape = (*self.x.shape[:2], self.y.shape[1])
        for tile in cover(shape, block_shape(shape, max(size, TILE_PAIRS))):
            yield tile, [*self._blocks(tile, size), *self._repairs(tile)]

    def _blocks(self, tile: Sequence[slice], size: int) -> Iterator[Piece]:
        extent = [cut.stop - cut.start for cut in tile]
        for target in cover(extent, block_shape(extent, size)):
            b, n, m = (
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(tile, target, strict=True)
            )
            reads = [(b, n)] * len(self.rows) + [(b, m)] * len(self.columns)
            yield Piece(self._block, list(enumerate(reads, 2)), target)

    def _block(self, kernel: Kernel, *sides: Tensor) -> Tensor:
        return kernel.block(sides[: len(self.rows)], sides[len(self.rows) :])

    def _repairs(self, tile: Sequence[slice]) -> Iterator[Piece]:
        if not self.kernel.cancels:
            return
        b, n, m = tile
        near = near_pairs(self.centred[0][b, n], self.centred[1][b, m])
        for chunk in near.split(self.paired_size) if len(near) else ():
            k, i, j = chunk.unbind(1)
            x_rows = (k + b.start) * self.x.shape[1] + i + n.start
            y_rows = (k + b.start) * self.y.shape[1] + j + m.start
            yield Piece(_paired, [(0, (x_rows,)), (1, (y_rows,))], (k, i, j))


def _paired(kernel: Kernel, x: Tensor, y: Tensor) -> Tensor:
    return kernel.head(x, y)
