"""All that the engine knows of a head."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from torch import Tensor


class Kernel:
    """How to compute the table of a head, which is a module that maps pairs of points to costs.

    This class broadcasts the head's paired call, which is right for any head. A subclass moves
    work from the pairs to the points, with the same result up to rounding.

    Attributes:
        paired_width: About how many numbers the paired call holds for each pair.
        width: The same for `block`.
        cancels: Whether `block` subtracts embedded points, and so loses digits for near pairs.
            The engine then centres the points, and redoes those pairs with the paired call.
    """

    def __init__(self, head: Any, paired_width: int) -> None:
        self.head = head
        self.paired_width = self.width = paired_width
        self.cancels = False

    def embed(self, points: Tensor, centred: Tensor) -> Tensor:
        """The work for each point of `[B, P, F]` that rows and columns share.

        `centred` holds the same points, all moved by one vector to near the origin.
        """
        return points

    def prepare(self, embedded: Tensor, centred: Tensor, *, as_rows: bool) -> list[Tensor]:
        """What `block` needs of the points, as tensors `[B, P, ...]` that the engine may slice."""
        return [embedded]

    def block(
        self, rows: Sequence[Tensor], columns: Sequence[Tensor], reverse: bool = False
    ) -> Tensor:
        """The costs `[B, N, M]` from each row to each column, or the other way if `reverse`."""
        x, y = rows[0].unsqueeze(2), columns[0].unsqueeze(1)
        return self.head(y, x) if reverse else self.head(x, y)

    def traced(self, x: Tensor, y: Tensor) -> Tensor:
        """The table of two sets of points, with no branch on their values."""
        return self.head(x.unsqueeze(2), y.unsqueeze(1))

    def paired(self) -> "Kernel":
        return Kernel(self.head, self.paired_width)

    def on(self, head: Any) -> "Kernel":
        """The same kernel for a replica of the head."""
        kernel = copy(self)
        kernel.head = head
        return kernel
