"""Lower bounds on the cost from a query q to every point y of a cell.

For any third point c, the triangle inequality gives

    d(q, y) ≥ d(q, c) − d(y, c)        d(q, y) ≥ d(c, y) − d(c, q)

The first is used with each cell's own centre, and both with a few pivots far outside the gallery.
The cost the other way round obeys the same, with the arguments of d exchanged throughout.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_normnets.all_pairs.cells import FAN_OUT, CellStore, of_cells
from torch_normnets.all_pairs.gallery import Gallery, Prepared

PIVOTS = 16
_PIVOT_STRETCH = 5


class _Level(NamedTuple):
    """The leaves, or the branches, in one direction."""

    centres: Tensor
    radii: Tensor
    """The largest d(y, centre) in each cell."""
    floors: Tensor
    """For each cell, the least −d(y, p) for each pivot p, and then the least d(p, y)."""


class Bounds:
    def __init__(self, gallery: Gallery) -> None:
        self.gallery = gallery
        some = gallery.sample[:: max(1, len(gallery.sample) // PIVOTS)][:PIVOTS]
        pivots = gallery.origin + _PIVOT_STRETCH * (some - gallery.origin)
        self._pivots = gallery.prepared(pivots, as_rows=False)
        self._relative_slack = 64 * torch.finfo(pivots.dtype).eps
        self._least_slack = 8 * self._measured_rounding(torch.cat([pivots, some]))
        self._check_triangles(some)

        rows, columns = gallery.prepared(pivots, as_rows=True), [s.columns for s in gallery.leaves]
        ranges = [
            gallery.table(rows, columns, reverse).unflatten(1, (-1, FAN_OUT)).aminmax(dim=-1)
            for reverse in (False, True)
        ]
        points = gallery.points[gallery.filled].nan_to_num_(0, 0, 0)
        self._branches: list[tuple[Prepared, _Level]] = []
        self._leaves: list[tuple[list[CellStore], _Level]] = []
        for reverse in (False, True):
            floors = torch.cat([-ranges[not reverse].max, ranges[reverse].min]).T.contiguous()
            leaves = self._level(points, floors, reverse)
            self._leaves.append((gallery.stored(leaves.centres), leaves))
            branches = self._level(points, floors.unflatten(0, (-1, FAN_OUT)).amin(1), reverse)
            self._branches.append((gallery.prepared(branches.centres, as_rows=False), branches))

    def offsets(self, rows: Prepared, reverse: bool) -> Tensor:
        """For each query, d(q, p) for each pivot p, and then −d(p, q)."""
        to, back = (self.gallery.table(rows, self._pivots, r) for r in (reverse, not reverse))
        return torch.cat([to, -back], 1)

    def slack(self, offsets: Tensor) -> Tensor:
        """For each query, more than rounding can move a cost and a bound by, together."""
        return offsets.abs().amax(1).mul_(self._relative_slack).add_(self._least_slack)

    def of_branches(self, rows: Prepared, offsets: Tensor, reverse: bool) -> Tensor:
        """`[N, branches]`."""
        centres, level = self._branches[reverse]
        to_centres = self.gallery.table(rows, centres, reverse)
        return _highest(to_centres - level.radii, level.floors + offsets[:, None])

    def of_leaves(self, rows: Prepared, offsets: Tensor, branches: Tensor, reverse: bool) -> Tensor:
        """`[N, T × FAN_OUT]`, for the leaves of each query's own branches `[N, T]`."""
        centres, level = self._leaves[reverse]
        to_centres = self.gallery.in_cells(rows, centres, branches, reverse)
        radii, floors = of_cells(level.radii, branches), of_cells(level.floors, branches)
        return _highest(to_centres - radii, floors.add_(offsets[:, None]))

    def _level(self, points: Tensor, floors: Tensor, reverse: bool) -> _Level:
        gallery, cells = self.gallery, points.unflatten(0, (len(floors), -1))
        # If only rises cost anything, as in IQE and PQE, a corner of the cell has a radius of 0.
        corner = gallery.sample.amax(0) if reverse else gallery.sample.amin(0)
        trial = gallery.kernel.paired().block(
            [corner[None, None]], [gallery.sample[None]], not reverse
        )
        centres = cells.mean(1) if trial.any() else cells.amax(1) if reverse else cells.amin(1)

        leaves = torch.arange(len(points) // FAN_OUT, device=points.device).view(len(cells), -1)
        rows = gallery.prepared(centres, as_rows=True)
        radii = gallery.in_cells(rows, gallery.leaves, leaves, not reverse).amax(1)
        return _Level(centres, radii, floors)

    def _measured_rounding(self, points: Tensor) -> Tensor:
        """The most by which blocks differ from the paired call, which is the more exact."""
        gallery, paired = self.gallery, self.gallery.kernel.paired()
        rows = gallery.prepared(points, as_rows=True)
        table = gallery.table(rows, gallery.prepared(gallery.sample, as_rows=False), False)
        exact = [paired.block([some[None]], [gallery.sample[None]])[0] for some in points.split(4)]
        return (table - torch.cat(exact)).abs().nan_to_num(0, 0).max()

    def _check_triangles(self, points: Tensor) -> None:
        """A user's own head may not keep its promise, and then the bounds would hide neighbours."""
        head, ends = self.gallery.kernel.head, points.roll(1, 0)
        middles = (points + ends) / 2
        detours = head(points, middles) + head(middles, ends)
        allowed = detours * (1.001 + self._relative_slack) + self._least_slack
        if (head(points, ends) > allowed + self._relative_slack * detours.max()).any():
            raise ValueError(
                f"This {type(head).__name__} breaks the triangle inequality on the gallery, so an "
                "index would miss neighbours. Use topk, or find the fault with check_axioms."
            )


def _highest(by_centre: Tensor, by_pivots: Tensor) -> Tensor:
    """A NaN, from a point that is not finite, rules out nothing."""
    return by_centre.maximum(by_pivots.amax(-1)).nan_to_num_(-torch.inf, -torch.inf, -torch.inf)
