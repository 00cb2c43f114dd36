"""Cut a large table into blocks, and fill it piece by piece."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from torch import Tensor

from torch_normnets.all_pairs.kernel import Kernel

BLOCK_NUMBERS = 2**21
"""Numbers in one intermediate tensor on a CPU, so that a few of them fit in its cache."""

ACCELERATOR_BLOCK_NUMBERS = 2**26
"""The same where each operation has a high fixed cost: on a GPU, or in a compiled graph."""

Where = tuple[slice, ...] | tuple[Tensor, ...]


@dataclass(frozen=True)
class Piece:
    """`tile[target] = compute(kernel, *(inputs[i][where] for i, where in reads))`."""

    compute: Callable[..., Tensor]
    reads: Sequence[tuple[int, Where]]
    target: Where


Tiles = Iterator[tuple[Where, Sequence[Piece]]]
Plan = Callable[[], Tiles]
"""Yields each tile of the table with its pieces.

Pieces whose targets are slices cover the tile once. Pieces whose targets are tensors of indices
come after them, and overwrite those entries.
"""


def fill(shape: Sequence[int], plan: Plan, inputs: Sequence[Tensor], kernel: Kernel) -> Tensor:
    table = inputs[0].new_empty(shape)
    for tile, pieces in plan():
        for piece in pieces:
            read = (inputs[i][where] for i, where in piece.reads)
            table[tile][piece.target] = piece.compute(kernel, *read)
    return table


def pairs_in_block(width: int, like: Tensor) -> int:
    """How many pairs to take at once if each holds `width` numbers."""
    return max(1, (BLOCK_NUMBERS if like.is_cpu else ACCELERATOR_BLOCK_NUMBERS) // width)


def cover(shape: Sequence[int], block: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` with near-equal blocks of at most the size `block`."""

    def cuts(size: int, most: int) -> list[slice]:
        parts = -(-size // most)
        return [slice(size * i // parts, size * (i + 1) // parts) for i in range(parts)]

    return product(*map(cuts, shape, block))


def block_shape(shape: Sequence[int], pairs: int) -> tuple[int, int, int]:
    """A block of at most `pairs` pairs: square if large, else wide, since rows are vectorised."""
    _, height, width = shape
    columns = min(width, pairs, max(min(512, pairs // 16), math.isqrt(pairs), pairs // height))
    rows = min(height, pairs // columns)
    return pairs // (rows * columns), rows, columns
