"""A parameter, and where its hidden units lie."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_normnets.constraints.precision import norms
from torch_normnets.constraints.sharding import gathered, shared_like

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_BY_ROW = (nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.EmbeddingBag)


def unit_axis(layer: nn.Module, attribute: str) -> int | None:
    """The axis that counts hidden units, or None unless this is a weight of a known layer."""
    if attribute == "weight":
        if isinstance(layer, _BY_ROW):
            return 0
        hugging_face = any(base.__name__ == "Conv1D" for base in type(layer).__mro__)
        if isinstance(layer, _TRANSPOSED) or (hugging_face and hasattr(layer, "nf")):
            return 1
    if isinstance(layer, (nn.RNNBase, nn.RNNCellBase)) and attribute.startswith("weight_"):
        return 0
    if isinstance(layer, nn.MultiheadAttention) and attribute.endswith("_proj_weight"):
        return 0
    return None


def unit_blocks(layer: nn.Module) -> int:
    """A grouped transposed convolution stacks its groups on axis 0, each with its own units."""
    return layer.groups if isinstance(layer, _TRANSPOSED) else 1


@dataclass(eq=False)
class Weight:
    """A selected parameter. A tensor of fewer than two axes is one unit."""

    name: str
    tensor: Tensor
    layer: nn.Module
    attribute: str
    keys: tuple[str, ...]
    """Its names in the model's state dict; tied weights have several."""
    axis: int = 0
    blocks: int = 1
    named: bool = False
    """Whether the user asked for it by its own name."""

    @property
    def mask(self) -> Tensor | None:
        """The pruning mask. Pruning may begin or end at any step."""
        return self.layer._buffers.get(self.attribute + "_mask")

    @property
    def is_sparse(self) -> bool:
        """Whether it is an embedding whose gradients list only the rows that were used."""
        return getattr(self.layer, "sparse", False) is True

    @property
    def units(self) -> int:
        return self.tensor.shape[self.axis] * self.blocks if self.tensor.ndim > 1 else 1

    @property
    def fan_in_dims(self) -> tuple[int, ...]:
        ndim = self.tensor.ndim
        return tuple(dim for dim in range(ndim) if dim != self.axis or ndim == 1)

    def masked(self, x: Tensor | None = None) -> Tensor:
        """The weight as the layer uses it, or `x` of the same shape under the same mask."""
        x, mask = self.tensor if x is None else x, self.mask
        return x if mask is None else x * mask

    def unit_norms(self, x: Tensor, p: float) -> Tensor:
        """The norm of each unit of `x`, which has the weight's shape."""
        if self.blocks == 1:
            return gathered(norms(x, p, self.fan_in_dims)).flatten()
        per_input = gathered(norms(x, p, tuple(range(2, x.ndim))))
        return norms(per_input.reshape(self.blocks, -1, x.shape[1]), p, (1,)).flatten()

    def unit_dots(self, x: Tensor, y: Tensor) -> Tensor:
        """The dot product of each unit of `x` with that of `y`, in at least single precision."""
        products = x.to(torch.promote_types(x.dtype, torch.float32)) * y
        if self.blocks == 1:
            return gathered(products.sum(self.fan_in_dims)).flatten()
        return self.as_rows(products).sum(1)

    def spread(self, per_unit: Tensor) -> Tensor:
        """One number for each unit, or one for all, shaped to broadcast against the weight."""
        shape = [1] * self.tensor.ndim
        if per_unit.numel() > 1:
            shape[self.axis] = self.tensor.shape[self.axis]
            if self.blocks > 1:
                shape[0] = len(self.tensor)
                blocks = per_unit.view(self.blocks, 1, -1)
                per_unit = blocks.expand(-1, shape[0] // self.blocks, -1)
        return shared_like(per_unit.reshape(shape), self.tensor)

    def as_rows(self, x: Tensor) -> Tensor:
        """All of `x`, which has the weight's shape, with one unit in each row."""
        return self._units_first(gathered(x)).reshape(self.units, x.numel() // max(1, self.units))

    def write_rows(self, rows: Tensor) -> None:
        """Undo `as_rows` into the weight. Pruned entries keep their values."""
        x, shape, mask = self.tensor, self.tensor.shape, self.mask
        if self.blocks > 1:
            rest = math.prod(shape[2:])
            rows = rows.reshape(self.blocks, shape[1], -1, rest).transpose(1, 2).reshape(shape)
        elif x.ndim > 1:
            rows = rows.reshape(x.movedim(self.axis, 0).shape).movedim(0, self.axis)
        new = shared_like(rows.reshape(shape), x)
        x.copy_(new if mask is None else new.where(mask != 0, x))

    def _units_first(self, x: Tensor) -> Tensor:
        if self.blocks > 1:
            return x.unflatten(0, (self.blocks, -1)).transpose(1, 2)
        return x.movedim(self.axis, 0) if x.ndim > 1 else x
