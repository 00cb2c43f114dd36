"""The table of distances between two sets of points, in bounded working memory."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_normnets.all_pairs import blocks
from torch_normnets.all_pairs.embedded import EmbeddedSets
from torch_normnets.all_pairs.kernel import Kernel
from torch_normnets.all_pairs.recompute import fill_and_recompute
from torch_normnets.norms.modes import is_exporting, is_traced

MAX_BYTES = 2**36
"""The largest table or index that we agree to allocate: 64 GiB."""

EMBEDDED_NUMBERS = 2**24
"""Numbers in the embedded points. Larger sets go in parts, each embedded when it is needed."""

_PART_POINTS = 2048
"""The longest side of such a part, whose own table must be small too."""

_KEPT_BLOCKS = 4
"""Up to this many blocks are kept for the backward pass, and not computed again."""


def all_pairs(kernel: Kernel, x: Tensor, y: Tensor) -> Tensor:
    """`[B, N, F]` and `[B, M, F]` to `[B, N, M]`."""
    shape = (*x.shape[:2], y.shape[1])
    if is_traced() or 0 in shape:
        numbers = shape[0] * shape[2] * kernel.paired_width
        return in_row_chunks(lambda rows: kernel.traced(rows, y), x, numbers)

    pairs, points = math.prod(shape), max(2, EMBEDDED_NUMBERS // kernel.paired_width)
    if kernel.cancels and pairs <= blocks.pairs_in_block(kernel.paired_width, x) // 32:
        return kernel.paired().block([x], [y])  # embedding first does not pay for a tiny table
    if kernel.cancels and shape[0] * (shape[1] + shape[2]) > points:
        rows, columns = (min(side, points // 2, _PART_POINTS) for side in shape[1:])
        plan = functools.partial(_in_parts, shape, (points // (rows + columns), rows, columns))
        return fill_and_recompute(shape, plan, [x, y], kernel, x)

    size, sets = blocks.pairs_in_block(kernel.width, x), EmbeddedSets(kernel, x, y)
    if pairs <= size and (table := sets.at_once()) is not None:
        return table
    plan = functools.partial(sets.plan, size)
    if pairs <= _KEPT_BLOCKS * size:
        return blocks.fill(shape, plan, sets.inputs(), kernel)
    return fill_and_recompute(shape, plan, sets.inputs(), kernel, x)


def in_row_chunks(fn: Callable[[Tensor], Tensor], x: Tensor, numbers_per_row: int) -> Tensor:
    """`fn(x)` over chunks of axis 1, in a form that the compiler and `torch.func` can trace."""
    most = blocks.ACCELERATOR_BLOCK_NUMBERS
    if torch.jit.is_tracing() and x.shape[1] * numbers_per_row > most:
        raise RuntimeError(
            "A traced graph holds all pairs at once, and for these inputs that takes gigabytes. "
            "Trace on fewer points, and feed the graph chunks of rows."
        )
    if is_exporting() or x.shape[1] * numbers_per_row <= most:
        return fn(x)
    chunks = x.split(max(1, most // numbers_per_row), dim=1)
    if is_traced() and not torch.compiler.is_compiling():  # torch.func has no checkpoints
        return torch.cat([fn(chunk) for chunk in chunks], dim=1)
    return torch.cat([checkpoint(fn, chunk, use_reentrant=False) for chunk in chunks], dim=1)


def check_size(
    shape: Sequence[int],
    like: Tensor,
    what: str = "A table",
    cure: str = "Use topk with a small k, or loop over chunks of x.",
) -> None:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return
    size = math.prod(shape) * like.element_size()
    if size > MAX_BYTES:
        raise ValueError(
            f"{what} of shape {list(shape)} takes {size / 2**30:,.0f} GiB, over the limit of "
            f"{MAX_BYTES // 2**30} GiB. {cure}"
        )


def _in_parts(shape: Sequence[int], part: Sequence[int]) -> blocks.Tiles:
    for b, n, m in blocks.cover(shape, part):
        yield (b, n, m), [blocks.Piece(all_pairs, [(0, (b, n)), (1, (b, m))], (slice(None),))]
