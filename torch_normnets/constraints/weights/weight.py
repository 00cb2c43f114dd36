"""A selected parameter, seen as rows of hidden units."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torch_normnets.constraints.weights.sharding import gathered, local, local_part


@dataclass(eq=False)
class Weight:
    """A tensor of fewer than two axes is one unit. See `Layout` for `axis` and `stacks`."""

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
        return self.tensor.shape[self.axis] * self.stacks if self.tensor.ndim > 1 else 1

    @property
    def fan_in_dims(self) -> tuple[int, ...]:
        """The axes along which the unit never changes."""
        kept = (self.axis, 0 if self.stacks > 1 else self.axis) if self.tensor.ndim > 1 else ()
        return tuple(dim for dim in range(self.tensor.ndim) if dim not in kept)

    def unit_numbers(self) -> Tensor:
        """The unit of each entry, with the fan-in axes left at size 1."""
        shape = [1 if dim in self.fan_in_dims else n for dim, n in enumerate(self.tensor.shape)]
        numbers = torch.arange(self.units, device="cpu").view(self.stacks, -1)
        if self.stacks > 1:
            numbers = numbers.repeat_interleave(shape[0] // self.stacks, 0)
        return numbers.view(shape)

    def masked(self, x: Tensor | None = None) -> Tensor:
        """The weight as the layer uses it, or `x` of the same shape under the same mask."""
        x, mask = self.tensor if x is None else x, self.mask
        return x if mask is None else x * mask

    def read_rows(self) -> Tensor:
        """All of it, from every rank, with one unit in each row."""
        x = gathered(self.masked())
        return self._units_first(x).reshape(self.units, x.numel() // max(1, self.units))

    def write_rows(self, rows: Tensor) -> None:
        """Undo `read_rows`. Pruned entries keep their values."""
        x, mask = self.tensor, self.mask
        if x.ndim > 1:
            shape = self._units_first(torch.empty(x.shape, device="meta")).shape
            rows = rows.reshape(shape).movedim(1, self.axis + 1)
        new = local_part(rows.reshape(x.shape), x)
        local(x).copy_(new if mask is None else new.where(local(mask) != 0, local(x)))

    def _units_first(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (self.stacks, -1)).movedim(self.axis + 1, 1) if x.ndim > 1 else x
