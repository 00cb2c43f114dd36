"""Nearest neighbours without the full table of distances."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from torch_normnets import arguments
from torch_normnets.all_pairs.kernel import Kernel
from torch_normnets.all_pairs.table import all_pairs, check_size, in_row_chunks
from torch_normnets.norms.modes import is_exporting, is_traced

Direction = Literal["from", "to"]

TILE_QUERIES = 1024
TILE_GALLERY = 4096

SPARE = 2
"""A shortlist has this many more rows than were asked for, and the paired call ranks them.

So the answer does not depend on how a table happened to round the last place.
"""


class Neighbours(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(kernel: Kernel, x: Tensor, y: Tensor, k: int, direction: Direction) -> Neighbours:
    """The `k` nearest rows of `[B, M, F]` for each row of `[B, N, F]`."""
    reverse = checked_search(x, y, k, direction)
    return ranked(kernel, x, y, shortlist(kernel, x, y, k, reverse), k, reverse)


def checked_search(x: Tensor, y: Tensor, k: int, direction: Direction) -> bool:
    """Whether costs run from the gallery to the query."""
    if arguments.count("k", k) > y.shape[1]:
        raise ValueError(f"k={k}, but there are only {y.shape[1]} rows to choose from.")
    check_size((*x.shape[:2], k), x)
    return arguments.one_of("direction", direction, get_args(Direction)) == "to"


@torch.no_grad()
def shortlist(kernel: Kernel, x: Tensor, y: Tensor, k: int, reverse: bool) -> Tensor:
    """The numbers `[B, N, k + SPARE]` of the nearest rows of `y`, or of all if it has fewer."""

    def table(queries: Tensor, gallery: Tensor) -> Tensor:
        if reverse:
            return all_pairs(kernel, gallery, queries).mT
        return all_pairs(kernel, queries, gallery)

    if is_exporting():  # a loop would fix the sizes
        return table(x, y).topk(k, largest=False).indices

    width = max(TILE_GALLERY, k)
    numbers = torch.arange(y.shape[1], device=y.device).split(width)

    def search(queries: Tensor, gallery: Tensor) -> Tensor:
        tables = (table(queries, part) for part in gallery.split(width, dim=1))
        return smallest_of_all(map(Neighbours, tables, numbers), k + SPARE).indices

    pairs = min(x.shape[1], TILE_QUERIES) * min(y.shape[1], width)
    batches = max(1, TILE_QUERIES * TILE_GALLERY // max(1, pairs))
    return torch.cat(
        [
            torch.cat([search(rows, points) for rows in some.split(TILE_QUERIES, dim=1)], dim=1)
            for some, points in zip(x.split(batches), y.split(batches), strict=True)
        ]
    )


def ranked(
    kernel: Kernel, x: Tensor, y: Tensor, candidates: Tensor, k: int, reverse: bool
) -> Neighbours:
    """The best `k` of each query's candidates by the paired call; of equals, the earlier row."""
    candidates = candidates.sort().values
    batches = torch.arange(y.shape[0], device=y.device).view(-1, 1, 1)

    def costs(rows: Tensor) -> Tensor:
        whole = is_exporting() or rows.shape[1] == x.shape[1]
        queries, some = (x, candidates) if whole else (x[:, rows[0]], candidates[:, rows[0]])
        pair = queries.unsqueeze(2), y[batches, some]
        return kernel.head(*(pair[::-1] if reverse else pair))

    rows = torch.arange(x.shape[1], device=x.device)[None]
    numbers = 8 * x.shape[0] * candidates.shape[-1] * kernel.paired_width
    values = in_row_chunks(costs, rows, numbers)
    # ONNX has no stable sort, but its TopK is stable.
    values, order = values.topk(k, largest=False) if is_exporting() else values.sort(stable=True)
    return Neighbours(values[..., :k], candidates.gather(-1, order[..., :k]))


def smallest(costs: Neighbours, count: int) -> Neighbours:
    """The `count` lowest costs, ascending. Where equals do not all fit, the earlier rows do."""
    values, indices = costs.values, costs.indices.expand_as(costs.values)
    best, where = values.topk(min(count + 1, values.shape[-1]), largest=False)
    if best.shape[-1] > count:
        is_tied = best[..., count - 1] == best[..., count]
        best, where = best[..., :count], where[..., :count]
        if not is_traced() and is_tied.any():
            tied, last = values[is_tied], best[is_tied][:, -1:]
            keys = indices[is_tied].masked_fill_(tied != last, 2**62).masked_fill_(tied < last, -1)
            chosen = keys.topk(count, largest=False).indices
            where[is_tied] = chosen.gather(-1, tied.gather(-1, chosen).argsort())
    return Neighbours(best, indices.gather(-1, where))


def smallest_of_all(parts: Iterable[Neighbours], count: int) -> Neighbours:
    """`smallest` of the parts side by side, of which only one is held at a time."""
    found = (smallest(part, count) for part in parts)
    best = next(found)
    for new in found:
        values, indices = (torch.cat(both, -1) for both in zip(best, new, strict=True))
        best = smallest(Neighbours(values, indices), count)
    return best
