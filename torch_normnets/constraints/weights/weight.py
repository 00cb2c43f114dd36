"""A selected parameter, seen as rows of hidden units."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from torch_normnets.constraints.weights.layers import is_kind
from torch_normnets.constraints.weights.precision import at_least_single, rounded_toward
from torch_normnets.constraints.weights.sharding import gathered, local, local_part


@dataclass(eq=False)
class Weight:
    """A tensor of fewer than two axes is one unit a block. See `Layout` for `axis` and `stacks`."""

    name: str
    tensor: Tensor
    layer: nn.Module
    attribute: str
    axis: int = 0
    stacks: int = 1
    keys: dict[str, Tensor] = field(default_factory=dict)
    """The parameters that share its entries, itself too, under their names in the state dict."""
    named: bool = False
    """Whether the user asked for it by its own name."""
    blocks: int = 1
    """Equal runs of units that each count as a tensor."""
    center: Tensor | None = None
    """If set, norms and sets see the weight minus this."""
    first_norms: Tensor | None = None
    """If set, the limit of each of its groups is a multiple of these."""

    @property
    def mask(self) -> Tensor | None:
        """The pruning mask. Pruning may begin or end at any step."""
        return self.layer._buffers.get(self.attribute + "_mask")

    @property
    def padding_row(self) -> int | None:
        return vars(self.layer).get("padding_idx") if self.axis == 0 else None

    @property
    def is_sparse(self) -> bool:
        """Whether it is an embedding whose gradients list only the rows that were used."""
        return getattr(self.layer, "sparse", False) is True

    @property
    def units(self) -> int:
        return self.tensor.shape[self.axis] * self.stacks if self.tensor.ndim > 1 else self.blocks

    @property
    def matrices(self) -> int:
        """How many whole matrices it stacks, as experts do. Each is split into the blocks."""
        return 1 if is_kind(self.layer, "_ConvNd") else self.stacks

    @property
    def pieces(self) -> int:
        """How many equal runs of its units count as a tensor: each block of each expert."""
        return self.matrices * self.blocks

    @property
    def fan_in_dims(self) -> tuple[int, ...]:
        """The axes along which the unit never changes."""
        is_split = self.tensor.ndim > 1 or self.blocks > 1
        kept = (self.axis, 0 if self.stacks > 1 else self.axis) if is_split else ()
        return tuple(dim for dim in range(self.tensor.ndim) if dim not in kept)

    def unit_numbers(self) -> Tensor:
        """The unit of each entry, with the fan-in axes left at size 1."""
        shape = [1 if dim in self.fan_in_dims else n for dim, n in enumerate(self.tensor.shape)]
        numbers = torch.arange(self.units, device="cpu").view(self.stacks, -1)
        if self.stacks > 1:
            numbers = numbers.repeat_interleave(shape[0] // self.stacks, 0)
        if len(shape) == 1:
            numbers = numbers.repeat_interleave(shape[0] // self.blocks)
        return numbers.view(shape)

    def piece_of(self, units: Tensor) -> Tensor:
        return units // max(1, self.units // self.pieces)

    def shared_among_experts(self, norms: Tensor, p: float) -> Tensor:
        """Formats 1 and 2 have one p-norm for all the experts. Each now gets an equal share."""
        return norms.repeat(self.matrices) / self.matrices ** (1 / p)

    def part(self, units: Tensor | slice) -> "Weight":
        """Some units of a plain matrix. A slice gives a view, and a list of them a copy."""
        at = (*[slice(None)] * self.axis, units)
        center = None if self.center is None else self.center[at]
        norms = None if self.first_norms is None else self.first_norms[units]
        return replace(self, tensor=self.tensor[at], center=center, first_norms=norms, blocks=1)

    def holding(self, gradient: Tensor) -> "Weight":
        """Its gradient, to be read and written as it is."""
        return replace(self, tensor=gradient, center=None)

    def offset(self, out: Tensor | None = None) -> Tensor:
        """The weight as the layer uses it, measured from its center. `out` is scratch space."""
        x, mask = self.tensor, self.mask
        x = x if self.center is None else torch.sub(at_least_single(x), self.center, out=out)
        return x if mask is None else x * mask

    def read_rows(self) -> Tensor:
        """All of its offset, from every rank, with one unit in each row."""
        return self.as_rows(gathered(self.offset()))

    def as_rows(self, x: Tensor) -> Tensor:
        return self._units_first(x).reshape(self.units, x.numel() // max(1, self.units))

    def from_rows(self, rows: Tensor) -> Tensor:
        """Undo `as_rows`."""
        x = self.tensor
        if x.ndim > 1:
            shape = self._units_first(torch.empty(x.shape, device="meta")).shape
            rows = rows.reshape(shape).movedim(1, self.axis + 1)
        return rows.reshape(x.shape)

    def write_rows(self, rows: Tensor) -> None:
        """Undo `read_rows`. Pruned entries keep their values, as do those that did not change."""
        x, mask = local(self.tensor), self.mask
        new = local_part(self.from_rows(rows), self.tensor)
        if self.center is not None:
            center = local(self.center)
            new = x.where(new == local(self.offset()), rounded_toward(center + new, center))
        elif new.dtype != x.dtype:
            new = rounded_toward(new, x.new_zeros(()))
        x.copy_(new if mask is None else new.where(local(mask) != 0, x))

    def _units_first(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self.stacks, -1)).movedim(self.axis + 1, 1) if x.ndim > 1 else x
