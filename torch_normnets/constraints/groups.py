"""The groups of weights that each get one norm: units, tensors, or everything."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from torch_normnets.constraints import precision
from torch_normnets.constraints.selection import Per
from torch_normnets.constraints.unit_norms import UnitNorms
from torch_normnets.constraints.weights import Weight


class Groups:
    """Numbers all groups of some weights in one flat tensor, so that they share each call."""

    def __init__(self, weights: Sequence[Weight], per: Per) -> None:
        self.weights, self.per = weights, per
        self.tensors = [weight.tensor for weight in weights]
        self._signature = _signature(self.tensors)
        self._units = UnitNorms(weights)
        self.device, self.dtype = self._units.values.device, self._units.values.dtype
        self.margin = max(map(precision.margin, self.tensors))
        self.sizes = [weight.units if per == "unit" else 1 for weight in weights]
        """How many groups each weight takes part in."""
        self._starts = [0, *accumulate(self.sizes)]
        self._values = self._units.values.new_empty(self._starts[-1])
        self._parts = self._values.split(self.sizes)
        self._plain = list(map(self._units.is_plain, weights))
        self._views = [w.spread(part) for w, part in zip(weights, self._parts, strict=True)]
        self._copied = [i for i, plain in enumerate(self._plain) if not plain]
        large = self._units.large if per == "unit" and self.device.type == "cpu" else []
        self._sparing = [i for i in large if self._plain[i]]
        """Where it pays to look at the factors. On other devices that would make the host wait."""
        self._whole = sorted(set(range(len(weights))).difference(self._sparing, self._copied))
        self._busy: set[int] = set()

    def __len__(self) -> int:
        return 1 if self.per == "global" else self._starts[-1]

    def is_current(self, weights: Sequence[Weight]) -> bool:
        """Whether this still describes `weights`, which may have been moved or converted."""
        return weights is self.weights and self._signature == _signature(self.tensors)

    @torch.no_grad()
    def norms(self, p: float, of: Sequence[Tensor] | None = None) -> Tensor:
        """The norm of each group of the weights, or of tensors like them."""
        tensors = self.tensors if of is None else of
        for i in self._units.large:
            self._units.measure_large(i, tensors[i], p)
        self._units.measure_small(tensors, p)
        return self._merged(p).clone()

    def for_each(self, per_weight: Sequence[float]) -> Tensor:
        """One number for each weight as one for each group; the global group gets their sum."""
        values = torch.tensor(per_weight, dtype=self.dtype, device="cpu")
        sizes = torch.tensor(self.sizes, device="cpu")
        values = values.sum()[None] if self.per == "global" else values.repeat_interleave(sizes)
        return values.to(self.device)

    def spread(self, values: Tensor) -> list[Tensor]:
        """One number for each group, shaped to broadcast against each weight in turn."""
        self._values.copy_(values)
        for i in self._copied:
            self._views[i] = self.weights[i].spread(self._parts[i].to(self.tensors[i].device))
        return self._views

    def by_name(self, values: Tensor) -> dict[str, Tensor]:
        """One number for each group, under its weight's name. The global group's name is empty."""
        if self.per == "global":
            return {"": values}
        return dict(zip((w.name for w in self.weights), values.split(self.sizes), strict=True))

    @torch.no_grad()
    def rescale_(self, factors_for: Callable[[Tensor], Tensor]) -> None:
        """Multiply each group by a function of its Euclidean length.

        On a CPU the cost is that of memory traffic, so units whose factor is 1 are skipped, and a
        tensor that changed throughout last time is scaled while it is still in the cache.
        """
        done, self._busy = self._busy, set()
        for i in self._units.large:
            lengths = self._units.measure_large(i, self.tensors[i], 2)
            if i in done:
                self._parts[i].copy_(factors_for(lengths))
                self.tensors[i].mul_(self._views[i])
        self._units.measure_small(self.tensors, 2)
        views = self.spread(factors_for(self._merged(2)))
        if self._values.is_cpu and not self._scale_sparingly(done):
            return
        if self._whole:
            torch._foreach_mul_(*([part[i] for i in self._whole] for part in (self.tensors, views)))
        for i in self._copied:
            self.tensors[i].mul_(views[i])

    def _scale_sparingly(self, done: set[int]) -> bool:
        """Scale the large tensors but those that are `done`. Tells whether any factor is not 1."""
        factors = self._values.numpy()  # numpy copies rows several times as fast as torch
        differs = factors != 1
        for i in self._sparing:
            x, mine = self.tensors[i], slice(self._starts[i], self._starts[i + 1])
            (changed,) = differs[mine].nonzero()
            if 6 * len(changed) > self.sizes[i]:
                self._busy.add(i)
            if i in done or len(changed) == 0:
                continue
            if i in self._busy or precision.is_half(x) or x.stride(self.weights[i].axis) == 1:
                x.mul_(self._views[i])
            else:
                units = x.detach().numpy().swapaxes(0, self.weights[i].axis)
                units[changed] *= factors[mine][changed].reshape(-1, *[1] * (x.ndim - 1))
                torch.autograd.graph.increment_version(x)
        return bool(differs.any())

    def _merged(self, p: float) -> Tensor:
        if self.per == "unit":
            return self._units.values
        parts = self._units.parts if self.per == "tensor" else [self._units.values]
        wide = precision.widest(self.device)
        return torch.stack(torch._foreach_norm(parts, p, dtype=wide)).to(self.dtype)


def _signature(tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
    # `Module.to` converts all of a model, so the two ends stand for the rest.
    return [(x.device, x.dtype, x.shape) for x in (tensors[0], tensors[-1])]
