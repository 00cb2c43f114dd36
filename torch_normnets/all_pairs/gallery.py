"""A gallery that is embedded once and stored in cells, so that any of them is quick to measure."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_normnets.all_pairs import blocks
from torch_normnets.all_pairs.cells import FAN_OUT, CellStore, in_cell_order, of_cells
from torch_normnets.all_pairs.kernel import Kernel
from torch_normnets.all_pairs.nearest import TILE_GALLERY, Neighbours
from torch_normnets.all_pairs.table import check_size

Prepared = Sequence[Tensor]

_SKETCH_FEATURES = 32
_SAMPLE = 256
_SCANNED_PAIRS = 2**20


class Gallery:
    """The points `[M, F]`, in leaves of near ones. `order` is that of an earlier gallery.

    Attributes:
        sample: A few of the points.
        filled: The number of the point at each place, with the last repeated to fill a branch.
        leaves: The prepared points at those places.
    """

    def __init__(self, kernel: Kernel, points: Tensor, order: Tensor | None) -> None:
        self.kernel, self.points = kernel, points
        self.sample = points[:: max(1, len(points) // _SAMPLE)].nan_to_num(0, 0, 0)
        self.origin = self.sample.median(0).values
        size = sum(side.nbytes for side in self.prepared(self.sample[:1], as_rows=False))
        shape = (len(points), size // points.element_size())
        check_size(shape, points, "An embedded gallery", "Split it over several indexes.")

        # Near means near in a random projection of the embedding, which is all that the head sees.
        shape = (self.embedded(self.sample[:1]).shape[-1], _SKETCH_FEATURES)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        self._projection = noise.to(points.device, torch.float32)
        sketches = torch.cat([self._sketch(self.embedded(part)) for part in self._parts(points)])
        self.order = in_cell_order(sketches) if order is None else order

        padding = -len(points) % FAN_OUT**2
        self.filled = torch.cat([self.order, self.order[-1:].expand(padding)])
        self._numbers = torch.nn.functional.pad(self.order, (0, padding), value=len(points))
        self._leaf_sketches = sketches[self.filled].unflatten(0, (-1, FAN_OUT)).mean(1)
        self._leaf_squares = self._leaf_sketches.square().sum(1)
        self.leaves = self.stored(points[self.filled])

    def embedded(self, points: Tensor) -> Tensor:
        return self.kernel.embed(points[None], (points - self.origin)[None])

    def prepared(
        self, points: Tensor, embedded: Tensor | None = None, *, as_rows: bool
    ) -> list[Tensor]:
        embedded = self.embedded(points) if embedded is None else embedded
        return self.kernel.prepare(embedded, (points - self.origin)[None], as_rows=as_rows)

    def stored(self, points: Tensor) -> list[CellStore]:
        """The points as prepared columns, of which each run of `FAN_OUT` is a cell."""
        like = self.prepared(points[:FAN_OUT], as_rows=False)
        stores, first = [CellStore(side, len(points) // FAN_OUT) for side in like], 0
        for part in self._parts(points):
            for store, side in zip(stores, self.prepared(part, as_rows=False), strict=True):
                store.columns[:, first : first + len(part)] = side
            first += len(part)
        return stores

    def near_leaves(self, embedded: Tensor, count: int) -> Tensor:
        """A guess at the `count` nearest leaves of each embedded point."""
        apart = self._leaf_squares.addmm(self._sketch(embedded), self._leaf_sketches.T, alpha=-2)
        return apart.topk(count, largest=False, sorted=False).indices

    def table(self, rows: Prepared, columns: Prepared, reverse: bool) -> Tensor:
        """`[N, M]`, from one set of rows and one of columns."""
        shape = (1, rows[0].shape[1], columns[0].shape[1])
        size = blocks.pairs_in_block(self.kernel.width, self.points)
        if shape[1] * shape[2] <= size:
            return self.kernel.block(rows, columns, reverse)[0]
        table = self.points.new_empty(shape)
        for _, n, m in blocks.cover(shape, blocks.block_shape(shape, size)):
            sides = [side[:, n] for side in rows], [side[:, m] for side in columns]
            table[:, n, m] = self.kernel.block(*sides, reverse)
        return table[0]

    def in_cells(
        self, rows: Prepared, stores: list[CellStore], cells: Tensor, reverse: bool
    ) -> Tensor:
        """From each row to the columns of its own cells `[N, T]`: `[N, T × FAN_OUT]`."""
        copied = sum(store.point_width for store in stores)
        size = blocks.pairs_in_block((self.kernel.width + copied) * FAN_OUT, self.points)
        own = [side.transpose(0, 1) for side in rows]
        if cells.numel() <= size:
            return self.kernel.block(own, [store.read(cells) for store in stores], reverse)[:, 0]
        table = self.points.new_empty(*cells.shape, FAN_OUT)
        for n, t in blocks.cover(cells.shape, (max(1, size // cells.shape[1]), size)):
            sides = [side[n] for side in own], [store.read(cells[n, t]) for store in stores]
            table[n, t] = self.kernel.block(*sides, reverse)[:, 0].unflatten(1, (-1, FAN_OUT))
        return table.flatten(1)

    def in_leaves(self, rows: Prepared, leaves: Tensor, reverse: bool) -> Neighbours:
        values = self.in_cells(rows, self.leaves, leaves, reverse)
        numbers = of_cells(self._numbers, leaves)
        return Neighbours(values.masked_fill_(numbers == len(self.points), torch.inf), numbers)

    def scan(self, rows: Prepared, reverse: bool) -> Iterator[Neighbours]:
        """The costs of all points, a part at a time."""
        width = max(TILE_GALLERY, _SCANNED_PAIRS // rows[0].shape[1])
        for (part,) in blocks.cover([len(self.points)], [width]):
            columns = [store.columns[:, part] for store in self.leaves]
            yield Neighbours(self.table(rows, columns, reverse), self._numbers[part])

    def _sketch(self, embedded: Tensor) -> Tensor:
        return (embedded[0].float() @ self._projection).nan_to_num_(0, 0, 0)

    def _parts(self, points: Tensor) -> Sequence[Tensor]:
        return points.split(blocks.pairs_in_block(self.kernel.paired_width, points))
