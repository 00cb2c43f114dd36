"""An exact search that skips each cell of a gallery which the triangle inequality rules out.

A few leaves near the query give a cost that enough rows are known to meet. Branches whose bound is
above that cost are skipped, and then so are such leaves of the other branches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torch_normnets.all_pairs import nearest
from torch_normnets.all_pairs.bounds import PIVOTS, Bounds
from torch_normnets.all_pairs.cells import FAN_OUT
from torch_normnets.all_pairs.gallery import Gallery, Prepared
from torch_normnets.all_pairs.kernel import Kernel
from torch_normnets.all_pairs.nearest import SPARE, Neighbours, smallest, smallest_of_all

_SEED_LEAVES = 8

_MOST_OPEN_BRANCHES = 0.9
_MOST_OPEN_LEAVES = 0.35
"""Beyond these shares, scanning the whole gallery is quicker than copying cells out of it."""

_CALL_NUMBERS = 2**19
"""About as much arithmetic as the fixed cost of one more batch of queries."""

_HELD_NUMBERS = 2**23
"""Numbers in the bounds of one batch."""


class _Queries(NamedTuple):
    points: Tensor
    embedded: Tensor
    rows: Prepared
    offsets: Tensor
    slack: Tensor

    def rows_of(self, some: Tensor) -> Prepared:
        return self.rows if len(self.points) == 1 else [side[:, some] for side in self.rows]


class Search:
    """Searches the points `[M, F]`. `order` is the `gallery.order` of an earlier search."""

    @torch.no_grad()
    def __init__(self, kernel: Kernel, points: Tensor, order: Tensor | None = None) -> None:
        self.kernel, self.gallery = kernel, Gallery(kernel, points, order)
        self._bounds, self._leaves = Bounds(self.gallery), len(self.gallery.filled) // FAN_OUT

    @torch.no_grad()
    def shortlist(self, queries: Tensor, k: int, reverse: bool) -> Tensor:
        """What `nearest.shortlist` gives for the queries `[N, F]`."""
        if len(queries) == 0 or k + SPARE >= len(self.gallery.points):
            return self._from_scratch(queries, self.gallery.points, k, reverse)
        most = _HELD_NUMBERS // max(2 * self._leaves, 4 * k)
        chunks = queries.split(max(1, min(nearest.TILE_QUERIES, most)))
        return torch.cat([self._shortlist(chunk, k, reverse) for chunk in chunks])

    def _shortlist(self, points: Tensor, k: int, reverse: bool) -> Tensor:
        gallery, count = self.gallery, k + SPARE
        embedded = gallery.embedded(points)
        rows = gallery.prepared(points, embedded, as_rows=True)
        offsets = self._bounds.offsets(rows, reverse)
        queries = _Queries(points, embedded, rows, offsets, self._bounds.slack(offsets))
        found = gallery.order.new_full((len(points), count), -1)

        for some, leaves in self._open_leaves(queries, count, reverse):
            costs = gallery.in_leaves(queries.rows_of(some), leaves, reverse)
            best = smallest(costs, count)
            found[some] = best.indices
            for row in self._unsure(best, k, queries.slack[some]):
                query = some[row, None]
                is_close = costs.values[row] <= best.values[row, -1] + queries.slack[query]
                close = costs.indices[row, is_close].sort().values
                redone = self._from_scratch(points[query], gallery.points[close], k, reverse)
                found[query] = close[redone]

        if len(some := (found[:, 0] < 0).nonzero()[:, 0]):
            best = smallest_of_all(gallery.scan(queries.rows_of(some), reverse), count)
            found[some] = best.indices
            if unsure := self._unsure(best, k, queries.slack[some]):
                some = some[unsure]
                found[some] = self._from_scratch(points[some], gallery.points, k, reverse)
        return found

    def _open_leaves(
        self, queries: _Queries, count: int, reverse: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of queries, with leaves that hold all of their `count` nearest rows.

        It leaves out the queries for which too little can be ruled out.
        """
        seeds = max(_SEED_LEAVES, 3 * count // FAN_OUT)
        if seeds > _MOST_OPEN_LEAVES * self._leaves:
            return
        near = self.gallery.near_leaves(queries.embedded, seeds)
        seen = self.gallery.in_leaves(queries.rows, near, reverse).values
        # No bound is above an infinite limit or a NaN, so such a query is left out.
        limits = seen.topk(count, largest=False).values[:, -1:] + queries.slack[:, None]

        bounds = self._bounds.of_branches(queries.rows, queries.offsets, reverse)
        wanted = _not_above(bounds, limits)
        batches = list(self._batches(wanted, _MOST_OPEN_BRANCHES * bounds.shape[1]))
        if not batches:
            return
        branches = bounds.topk(batches[0][1], largest=False).indices

        bounds = bounds.new_full((len(bounds), branches.shape[1] * FAN_OUT), torch.inf)
        wanted.fill_(self._leaves)
        for some, width in batches:
            rows, offsets = queries.rows_of(some), queries.offsets[some]
            part = self._bounds.of_leaves(rows, offsets, branches[some, :width], reverse)
            bounds[some, : part.shape[1]], wanted[some] = part, _not_above(part, limits[some])

        for some, width in self._batches(wanted, _MOST_OPEN_LEAVES * self._leaves):
            places = bounds[some].topk(width, largest=False, sorted=False).indices
            yield some, branches[some].gather(1, places // FAN_OUT) * FAN_OUT + places % FAN_OUT

    def _batches(self, wanted: Tensor, most: float) -> Iterator[tuple[Tensor, int]]:
        """Queries that want about as many cells, up to `most`; with that number, which falls."""
        counts, order = wanted.sort(descending=True)
        sizes = counts.tolist()
        first, waste = sum(size > most for size in sizes), 0
        for last in range(first + 1, len(sizes) + 1):
            is_full = (last - first) * sizes[first] * FAN_OUT * 2 * PIVOTS > _HELD_NUMBERS // 4
            if last < len(sizes) and not is_full:
                waste += (sizes[first] - sizes[last]) * FAN_OUT * self.kernel.width
                if waste <= _CALL_NUMBERS:
                    continue
            yield order[first:last], sizes[first]
            first, waste = last, 0

    def _unsure(self, best: Neighbours, k: int, slack: Tensor) -> list[int]:
        """The queries for which cancellation may have pushed a nearest row off the shortlist."""
        if not self.kernel.cancels:
            return []
        return (best.values[:, -1] <= best.values[:, k - 1] + slack).nonzero()[:, 0].tolist()

    def _from_scratch(self, queries: Tensor, points: Tensor, k: int, reverse: bool) -> Tensor:
        return nearest.shortlist(self.kernel, queries[None], points[None], k, reverse)[0]


def _not_above(bounds: Tensor, limits: Tensor) -> Tensor:
    return bounds.shape[1] - (bounds > limits).sum(1)
