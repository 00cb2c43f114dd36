"""How a distance splits its work between the points and the pairs of a table."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torch_normnets.all_pairs import Kernel
from torch_normnets.all_pairs.near_pairs import zero_where_equal
from torch_normnets.norms import Norm
from torch_normnets.norms.expansion import can_widen, expanded_lengths, for_expansion
from torch_normnets.norms.modes import is_exporting
from torch_normnets.norms.reductions import length


class _FormulaKernel(Kernel):
    """Prepares one tensor for the components and, for a definite head, one for the lengths."""

    def __init__(self, head: Any, paired_width: int, embeds: bool, definite: bool) -> None:
        super().__init__(head, paired_width)
        self.definite, self.cancels = definite, embeds or definite

    def _with_lengths(self, first: Tensor, centred: Tensor, as_rows: bool) -> list[Tensor]:
        if not self.definite:
            return [first]
        return [first, for_expansion(centred, left=as_rows) if can_widen(centred) else centred]

    def _lengths(self, rows: Sequence[Tensor], columns: Sequence[Tensor]) -> Tensor:
        x, y = rows[1], columns[1]
        if x.shape[-1] == self.head.in_features:
            return length(y.unsqueeze(1) - x.unsqueeze(2))
        return expanded_lengths(x, y)


class ComponentKernel(_FormulaKernel):
    """Embeds each point once, and broadcasts a `Distance`'s `components`.

    Args:
        head: The distance.
        paired_width: See `Kernel`.
        embeds: Whether `embed` does anything.
        is_featurewise: Whether `components` works on all features alike, so that it is quickest
            with the columns adjacent in memory, and has components(y, x) = components(−x, −y).
    """

    def __init__(self, head: Any, paired_width: int, embeds: bool, is_featurewise: bool) -> None:
        super().__init__(head, paired_width, embeds, head.definite)
        self.width, self.is_featurewise = head.pair_width, is_featurewise

    def embed(self, points: Tensor, centred: Tensor) -> Tensor:
        return self.head.embed(points)

    def prepare(self, embedded: Tensor, centred: Tensor, *, as_rows: bool) -> list[Tensor]:
        if self.is_featurewise and not as_rows:
            embedded = embedded.mT.contiguous().mT
        return self._with_lengths(embedded, centred, as_rows)

    def block(
        self, rows: Sequence[Tensor], columns: Sequence[Tensor], reverse: bool = False
    ) -> Tensor:
        head, x, y = self.head, rows[0].contiguous().unsqueeze(2), columns[0].unsqueeze(1)

        def one_way(back: bool) -> Tensor:
            if back == reverse:
                return head.pooling(head.components(x, y))
            return head.pooling(head.components(*((-x, -y) if self.is_featurewise else (y, x))))

        return head._with_options(one_way, lambda: self._lengths(rows, columns))


class NormKernel(_FormulaKernel):
    """Applies the linear part of a `NormDistance`'s norm to each point, and not to each pair."""

    def __init__(self, head: Any, paired_width: int, like: Tensor, least_width: int) -> None:
        super().__init__(head, paired_width, True, head.definite or head.norm.definite)
        if self.definite and not can_widen(like):
            least_width = max(least_width, head.in_features)
        self.width = max(head.norm._block_width(like), least_width)

    def embed(self, points: Tensor, centred: Tensor) -> Tensor:
        return self.head.norm.embed(centred)

    def prepare(self, embedded: Tensor, centred: Tensor, *, as_rows: bool) -> list[Tensor]:
        first = self.head.norm._block_points(embedded, as_rows=as_rows)
        return self._with_lengths(first, centred, as_rows)

    def block(
        self, rows: Sequence[Tensor], columns: Sequence[Tensor], reverse: bool = False
    ) -> Tensor:
        norm, x, y = self.head.norm, rows[0], columns[0]

        def components(back: bool) -> Tensor:
            is_negated = back != reverse and "symmetric" not in norm.axioms
            return norm._block_components(*((-x, -y) if is_negated else (x, y)))

        return self.head._from_components(components, lambda: self._lengths(rows, columns))

    def traced(self, x: Tensor, y: Tensor) -> Tensor:
        """With no search for near pairs, embedding first takes float64 to lose no digits."""
        norm = self.head.norm
        is_linear = type(norm).embed is Norm.embed and norm.weight is not None
        if not (is_linear and can_widen(x)) or is_exporting():
            return super().traced(x, y)
        rows, columns = (nn.functional.linear(p.double(), norm.weight.double()) for p in (x, y))
        z, step = (columns.unsqueeze(1) - rows.unsqueeze(2)).to(x.dtype), y[:, None] - x[:, :, None]
        value = self.head._from_components(
            lambda back: norm.components(-z if back else z), lambda: length(step)
        )
        return zero_where_equal(value, step)
