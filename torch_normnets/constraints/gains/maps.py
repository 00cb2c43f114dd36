"""Layers as batches of matrices, of which the largest singular value bounds the layer's gain.

A convolution acts on each frequency by one matrix, its kernel's Fourier transform there (Sedghi,
Gupta and Long, 2019). Zero padding and cropping cannot raise the gain, so the largest over all
frequencies holds at any input size.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from torch_normnets.constraints.weights.layers import is_kind, known_layout
from torch_normnets.constraints.weights.weight import Weight

MOST_ENTRIES = 2**31
"""Of the working memory for one layer, at 4 bytes each."""

_COMPOUND = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Bilinear)


@dataclass(frozen=True)
class LinearMap:
    """How a weight's rows make `pieces` independent maps: groups, experts or blocks."""

    pieces: int
    taps: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    is_transposed: bool = False

    @cached_property
    def phase_taps(self) -> list[int]:
        """With a stride s, every s-th tap forms a kernel of its own, on channels of its own."""
        return [-(-taps // stride) for taps, stride in zip(self.taps, self.strides, strict=True)]

    @cached_property
    def grid(self) -> list[int]:
        """The frequencies that are looked at along each axis."""
        per_tap = 6 if sum(taps > 1 for taps in self.phase_taps) > 1 else 12
        return [max(1, per_tap * (taps - 1)) for taps in self.phase_taps]

    @cached_property
    def allowance(self) -> float:
        """The most by which the gain between those frequencies can exceed that on them.

        Along an axis of k taps, a peak of height 1 is at least cos((k − 1) δ / 2) at a distance
        δ (Riesz's lemma), and the nearest of n frequencies is within π / n.
        """
        pairs = zip(self.phase_taps, self.grid, strict=True)
        return 1 / math.prod(math.cos((taps - 1) * math.pi / (2 * n)) for taps, n in pairs)

    @property
    def has_frequencies(self) -> bool:
        return math.prod(self.grid) > 1

    def working_entries(self, weight: Weight) -> int:
        """For each frequency: its rotations, and its matrices or else a vector for each tap."""
        taps, units = math.prod(self.phase_taps), weight.units // self.pieces
        fan_in = weight.tensor.numel() // weight.units // math.prod(self.taps)
        outputs, inputs = (fan_in, units) if self.is_transposed else (units, fan_in)
        each = self.pieces * inputs * math.prod(self.strides) * min(4 * outputs, 2 * taps)
        return math.prod(self.grid) // 2 * (each + 12 * taps)

    def kernel(self, rows: Tensor) -> Tensor:
        """`[pieces, outputs, taps, inputs]`, of stride 1. For a matrix it is a view."""
        x = rows.reshape(self.pieces, len(rows) // self.pieces, -1, *self.taps)
        if not (dims := len(self.taps)):
            return x.unsqueeze(2)
        x = x.transpose(1, 2) if self.is_transposed else x  # its adjoint has the same gain
        sizes = [*zip(self.phase_taps, self.strides, strict=True)]
        missing = [n * stride - taps for (n, stride), taps in zip(sizes, self.taps, strict=True)]
        if any(missing):
            x = nn.functional.pad(x, [pad for n in reversed(missing) for pad in (0, n)])
        x = x.reshape(*x.shape[:3], *(n for pair in sizes for n in pair))
        return x.permute(self._order()).flatten(dims + 2).flatten(2, -2).contiguous()

    def rows(self, kernel: Tensor) -> Tensor:
        """Undo `kernel`."""
        if not (dims := len(self.taps)):
            return kernel.flatten(2).flatten(0, 1)
        order = self._order()
        x = kernel.reshape(*kernel.shape[:2], *self.phase_taps, -1, *self.strides)
        x = x.permute([*map(order.index, sorted(order))])
        x = x.reshape(*x.shape[:3], *(x.shape[3 + 2 * i] * self.strides[i] for i in range(dims)))
        for axis, taps in enumerate(self.taps, 3):
            x = x.narrow(axis, 0, taps)
        return (x.transpose(1, 2) if self.is_transposed else x).flatten(2).flatten(0, 1)

    @cached_property
    def angles(self) -> Tensor | None:
        """ω·t for each frequency ω of the grid and each tap t, or None for a matrix."""
        if not self.has_frequencies:
            return None
        points = torch.tensor([*product(*map(range, self.grid))], device="cpu")
        taps = torch.tensor([*product(*map(range, self.phase_taps))], device="cpu")
        sizes = torch.tensor(self.grid, device="cpu")
        # The kernel is real, so of ω and −ω the first will do.
        opposites = torch.tensor(np.ravel_multi_index((-points % sizes).T.numpy(), self.grid))
        points = points[torch.arange(len(points), device="cpu") <= opposites]
        return 2 * math.pi * (points.double() / sizes) @ taps.double().T

    def _order(self) -> list[int]:
        dims = len(self.taps)
        return [0, 1, *range(3, 3 + 2 * dims, 2), 2, *range(4, 4 + 2 * dims, 2)]


def linear_map(owner: str, weight: Weight, layer: nn.Module) -> LinearMap:
    """The map that `layer` makes of `weight`. It raises if that is not known."""

    def refusal(reason: str, cure: str = "") -> ValueError:
        return ValueError(
            f"{owner} cannot bound the gain of {weight.name} ({type(layer).__name__}): {reason}. "
            f"Leave it out with params={cure}."
        )

    as_matrix = ", or limit it as a matrix with Projection(SpectralBall(...))"
    is_unknown = known_layout(weight.layer, weight.attribute, weight.name, weight.tensor) is None
    if is_unknown or isinstance(layer, _COMPOUND) or getattr(layer, "mode", None) == "max":
        reason = "the layer is not a linear map, an embedding or a convolution"
        raise refusal(reason, as_matrix * (weight.tensor.ndim > 1))
    if _has_own_forward(layer) and not weight.named:
        reason = "its class has a forward of its own, which may scale the result"
        raise refusal(reason, ", or name it there in full if it only applies the weight")
    if not is_kind(layer, "_ConvNd"):
        return LinearMap(weight.pieces)

    conv = vars(layer)
    if _repeats_inputs(conv):
        reason = (
            f"its {conv['padding_mode']} padding repeats inputs, by a share that varies in size"
        )
        raise refusal(reason, ', or pad with "zeros"')
    pieces = max(conv["groups"], weight.blocks)
    if pieces % conv["groups"] or pieces % weight.blocks:
        raise refusal(f"blocks={weight.blocks} cuts across its {conv['groups']} groups")
    # Dilation only relabels the frequencies, once a factor that it shares with the stride is gone.
    pairs = zip(conv["stride"], conv["dilation"], conv["kernel_size"], strict=True)
    strides = tuple(min(s // math.gcd(s, d), taps) for s, d, taps in pairs)
    found = LinearMap(pieces, conv["kernel_size"], strides, conv["transposed"])
    if (entries := found.working_entries(weight)) > MOST_ENTRIES:
        raise refusal(f"measuring it would take {4e-9 * entries:.0f} GB")
    return found


def _has_own_forward(layer: nn.Module) -> bool:
    """Whether a class outside torch replaces how one of torch's layers computes."""
    classes = type(layer).__mro__
    is_builtin = [kind.__module__.startswith("torch.nn.modules.") for kind in classes]
    first = is_builtin.index(True)
    overrides = any({"forward", "_conv_forward"} & vars(kind).keys() for kind in classes[:first])
    return overrides and classes[first] is not nn.Module


def _repeats_inputs(conv: dict) -> bool:
    pads = conv["_reversed_padding_repeated_twice"][::-1]
    if conv["padding_mode"] != "circular":
        return conv["padding_mode"] != "zeros" and any(pads)
    return any(
        (added := pads[2 * i] + pads[2 * i + 1]) and (stride > 1 or added > dilation * (taps - 1))
        for i, (stride, dilation, taps) in enumerate(
            zip(conv["stride"], conv["dilation"], conv["kernel_size"], strict=True)
        )
    )
