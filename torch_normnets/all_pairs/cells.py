"""Group points into cells of equal size, and read cells out of prepared columns."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

FAN_OUT = 16
"""Points in a leaf, and leaves in a branch. Either is a cell."""

_SAMPLE = 256


def in_cell_order(coordinates: Tensor) -> Tensor:
    """An order of the points `[M, D]` in which those of each leaf and branch lie close together.

    It halves them across their direction of most spread, again and again.
    """

    def branches(numbers: Tensor, points: Tensor) -> list[Tensor]:
        if len(points) <= FAN_OUT**2:
            return [numbers]
        first_half = -(-len(points) // FAN_OUT**2) // 2 * FAN_OUT**2
        halves = _along_spread(points[None])[0].tensor_split([first_half])
        return [branch for half in halves for branch in branches(numbers[half], points[half])]

    numbers = torch.arange(len(coordinates), device=coordinates.device)
    order = torch.cat(branches(numbers, coordinates))
    for some in order[: len(order) // FAN_OUT**2 * FAN_OUT**2].split(64 * FAN_OUT**2):
        size = FAN_OUT**2  # whole branches are alike, so they are halved together
        while size > FAN_OUT and len(some):
            runs = some.view(-1, size)
            runs.copy_(runs.gather(1, _along_spread(coordinates[runs])))
            size //= 2
    return order


def of_cells(values: Tensor, cells: Tensor) -> Tensor:
    """The rows of `values` in each of the cells `[N, T]`, as `[N, T × FAN_OUT, ...]`."""
    rows = values.view(len(values) // FAN_OUT, -1).index_select(0, cells.flatten())
    return rows.view(len(cells), -1, *values.shape[1:])


def _along_spread(points: Tensor) -> Tensor:
    """The order of each set `[B, P, D]` along its first principal axis, by power iteration."""
    sample = points[:, :: max(1, points.shape[1] // _SAMPLE)]
    sample = sample - sample.mean(1, keepdim=True)
    axis = sample.take_along_dim(sample.norm(dim=2, keepdim=True).argmax(1, keepdim=True), 1).mT
    for _ in range(4):
        axis = sample.mT @ (sample @ normalize(axis, dim=1))
    return (points @ normalize(axis, dim=1))[..., 0].argsort()


class CellStore:
    """Prepared columns `[1, cells × FAN_OUT, ...]`, which keep their memory layout when read."""

    def __init__(self, like: Tensor, cells: int) -> None:
        """`like` is a part of them."""
        axes = sorted(range(1, like.ndim), key=lambda axis: -like.stride()[axis])
        self._shape = [cells * FAN_OUT if axis == 1 else like.shape[axis] for axis in axes]
        self._undo = [0, *(1 + axes.index(axis) for axis in range(1, like.ndim))]
        self._point_axis, self.point_width = axes.index(1), like[0, 0].numel()
        storage = like.new_empty(1, *self._shape)
        self.columns = storage.permute(self._undo)
        # Each cell is a few runs of adjacent numbers, and copying those is quick.
        runs = storage.shape[: 1 + self._point_axis].numel()
        self._runs = storage.view(runs * cells, -1)
        self._first_runs = torch.arange(0, runs * cells, cells, device=like.device)[:, None]

    def read(self, cells: Tensor) -> Tensor:
        """The points of the cells `[N, T]`, as `[N, T × FAN_OUT, ...]`."""
        runs = self._runs.index_select(0, (cells.unsqueeze(1) + self._first_runs).view(-1))
        shape = [-1 if axis == self._point_axis else n for axis, n in enumerate(self._shape)]
        return runs.view(len(cells), *shape).permute(self._undo)
