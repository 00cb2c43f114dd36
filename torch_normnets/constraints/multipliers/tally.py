"""The weighted mean of a constraint's values, over calls and ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from torch_normnets.constraints.multipliers.multiplier import lasting
from torch_normnets.constraints.weights.precision import widened
from torch_normnets.constraints.weights.sharding import is_distributed

_DENSE = 4096
"""Up to this many entries, updating all costs no more than finding those that were called."""


class Call(NamedTuple):
    excess: Tensor
    """Zero where it is absent."""
    absent: Tensor
    weight: Tensor | None = None
    rows: Tensor | None = None
    """Its `index`."""

    def sums(self) -> Tensor:
        """The weighted excess and the weight, on a new last axis."""
        present = ~self.absent if self.weight is None else self.weight.masked_fill(self.absent, 0)
        return widened(torch.stack([self.excess * present, present], -1), self.excess.device)


class Tally:
    """A lone call, as in most steps, passes through with no arithmetic."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.calls: list[Call] = []
        self.compiled = torch.zeros(*shape, 2, dtype=torch.float64, device="cpu")
        """The sums of compiled calls, whose other outputs the next call may overwrite."""
        self.has_compiled = False

    def __bool__(self) -> bool:
        return bool(self.calls) or self.has_compiled

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.compiled = self.compiled.clone()  # spawned ranks would share its memory

    def move_to(self, device: torch.device) -> None:
        if self.compiled.device != device:
            self.compiled = lasting(self.compiled, device)

    def add(self, call: Call) -> None:
        if torch.compiler.is_compiling():
            self.compiled.add_(self._dense(call))
            self.has_compiled = True
        elif len(self.calls) < 64 or call.rows is not None:
            self.calls = [*self.calls, call]
        else:
            self.calls = [_mean(sum(map(self._dense, self.calls), self._dense(call)))]

    def mark(self) -> tuple[list[Call], Tensor | None]:
        return self.calls, self.compiled.clone() if self.has_compiled else None

    def rewind(self, calls: Sequence[Call] = (), compiled: Tensor | None = None) -> None:
        """Go back to a `mark`, or to nothing."""
        if self.has_compiled:
            self.compiled.zero_() if compiled is None else self.compiled.copy_(compiled)
        self.calls, self.has_compiled = list(calls), compiled is not None

    def take(self) -> Call | None:
        """The mean as one call, after which it starts anew. Every rank must call this."""
        calls, is_shared, mean = self.calls, is_distributed(), None
        if len(calls) == 1 and calls[0].rows is None and not (is_shared or self.has_compiled):
            mean = calls[0]
        elif self.compiled.numel() > 2 * _DENSE and (count := self._rows_if_all_indexed()):
            mean = self._indexed_mean(count)
        elif self or is_shared:
            sums = sum(map(self._dense, calls), self.compiled.clone())
            if is_shared:
                distributed.all_reduce(sums)
            mean = _mean(sums)
        self.rewind()
        return mean

    def _dense(self, call: Call) -> Tensor:
        if call.rows is None:
            return call.sums()
        return torch.zeros_like(self.compiled).index_put_((call.rows,), call.sums(), True)

    def _rows_if_all_indexed(self) -> int:
        """The most rows that a rank has, or 0 if any call was on all entries."""
        is_dense = self.has_compiled or any(call.rows is None for call in self.calls)
        found = [int(is_dense), sum(len(call.excess) for call in self.calls)]
        if is_distributed():
            shared = torch.tensor(found, device=self.compiled.device)
            distributed.all_reduce(shared, distributed.ReduceOp.MAX)
            found = shared.tolist()
        return 0 if found[0] else found[1]

    def _indexed_mean(self, count: int) -> Call:
        """An index that occurs twice gets the same mean twice, so nothing waits for `unique`."""
        index = torch.zeros(count, dtype=torch.long, device=self.compiled.device)
        sums = self.compiled.new_zeros(count, *self.compiled.shape[1:])
        if self.calls:  # a rank with fewer rows pads them with its first index, at weight 0
            mine = torch.cat([call.rows for call in self.calls if call.rows is not None])
            index[: len(mine)], sums[: len(mine)] = mine, torch.cat([c.sums() for c in self.calls])
            index[len(mine) :] = index[0]
        if is_distributed():
            index, sums = map(_from_all_ranks, (index, sums))
        merged = self.compiled.index_put_((index,), sums, accumulate=True)[index]
        self.compiled[index] = 0
        return _mean(merged)._replace(rows=index)


def _mean(sums: Tensor) -> Call:
    total, weight = sums.unbind(-1)
    absent = weight == 0
    return Call((total / weight).masked_fill_(absent, 0), absent, weight)


def _from_all_ranks(x: Tensor) -> Tensor:
    parts = [torch.empty_like(x) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, x)
    return torch.cat(parts)
