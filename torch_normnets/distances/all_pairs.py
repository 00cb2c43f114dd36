"""The table of distances between two sets of points, in bounded working memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_normnets.distances import blocks
from torch_normnets.distances.embedded import EmbeddedSets
from torch_normnets.norms.reductions import is_exporting, is_traced

if TYPE_CHECKING:
    from torch_normnets.distances.base import Distance

BLOCK_NUMBERS = 2**21
"""Numbers in one intermediate tensor on a CPU, so that a few of them fit in its cache."""

ACCELERATOR_BLOCK_NUMBERS = 2**26
"""The same where each operation has a high fixed cost: on a GPU, or in a compiled graph."""

EMBEDDED_NUMBERS = 2**24
"""Numbers in the embedded points. Larger sets go in parts, each embedded when it is needed."""

_PART_POINTS = 2048
"""The longest side of such a part, whose own table must be small too."""

_KEPT_BLOCKS = 4
"""Up to this many blocks are kept for the backward pass, and not computed again."""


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
    if head._is_opaque() or (head._cancels() and (tiny or x.element_size() < 4)):
        if pairs <= paired_size:
            return head._broadcast(x, y)
        plan = _in_blocks(head._broadcast, shape, blocks.block_shape(shape, paired_size))
        return blocks.fill(shape, plan, [x, y], head, recompute=pairs > _KEPT_BLOCKS * paired_size)

    points = max(2, EMBEDDED_NUMBERS // head.pair_width)
    if head._cancels() and shape[0] * (shape[1] + shape[2]) > points:
        rows, columns = (min(side, points // 2, _PART_POINTS) for side in shape[1:])
        part = (points // (rows + columns), rows, columns)
        plan = _in_blocks(functools.partial(all_pairs, head), shape, part)
        return blocks.fill(shape, plan, [x, y], head, recompute=True)

    size, sets = max(1, budget // head._grid_width(x)), EmbeddedSets(head, x, y, paired_size)
    if pairs <= size and (table := sets.at_once()) is not None:
        return table
    plan = functools.partial(sets.plan, size)
    return blocks.fill(shape, plan, sets.inputs(), head, recompute=pairs > _KEPT_BLOCKS * size)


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


def _in_blocks(
    table: Callable[[Tensor, Tensor], Tensor], shape: Sequence[int], block: Sequence[int]
) -> blocks.Plan:
    """Call `table` on blocks of the points themselves."""

    def plan() -> blocks.Tiles:
        for b, n, m in blocks.cover(shape, block):
            yield (b, n, m), [blocks.Piece(table, [(0, (b, n)), (1, (b, m))], (slice(None),))]

    return plan
