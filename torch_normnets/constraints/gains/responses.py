"""What a kernel does at each frequency, as a batch of real matrices.

At a frequency ω, a kernel acts by the matrix Σₜ exp(−iω·t) Kₜ over its taps t. A complex vector is
held as its real part and then its imaginary part, so exp(−iω·t) is a 2 × 2 rotation. In the
formulas below, f counts frequencies, t taps, p pieces, w vectors, o outputs and i inputs, and c and
d are the two parts of an output and of an input.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor


class Responses(ABC):
    """`count` matrices, piece by piece and frequency by frequency. Vectors are rows."""

    def __init__(self, kernel: Tensor, rotations: Tensor) -> None:
        """`kernel` is `[p, o, t, i]`, and `rotations` is `[f, c, t, d]`."""
        self.kernel, self.rotations = kernel, rotations
        self.batch = len(kernel), len(rotations)
        self.count, self.parts = math.prod(self.batch), rotations.shape[1]
        self.outputs, self.inputs = self.parts * kernel.shape[1], self.parts * kernel.shape[3]

    @abstractmethod
    def forward(self, rows: Tensor) -> Tensor:
        """`[count, w, outputs]` from `[count, w, inputs]`."""

    @abstractmethod
    def backward(self, rows: Tensor) -> Tensor:
        """The same for the transposed matrices."""

    @abstractmethod
    def slope(self, left: Tensor, right: Tensor) -> Tensor:
        """The gradient in the kernel of the sum of ⟨left, forward(right)⟩."""


class Formed(Responses):
    """The matrices themselves."""

    def __init__(self, kernel: Tensor, rotations: Tensor) -> None:
        super().__init__(kernel, rotations)
        is_matrix = self.parts == 1
        matrices = kernel if is_matrix else torch.einsum("fctd,poti->pfcodi", rotations, kernel)
        self.matrices = matrices.reshape(self.count, self.outputs, self.inputs)

    def forward(self, rows: Tensor) -> Tensor:
        return _times(self.matrices.mT)(rows)

    def backward(self, rows: Tensor) -> Tensor:
        return _times(self.matrices)(rows)

    def slope(self, left: Tensor, right: Tensor) -> Tensor:
        outer = left.mT @ right
        if self.parts == 1:
            return outer.view(self.kernel.shape)
        outer = outer.view(*self.batch, 2, self.outputs // 2, 2, -1)
        return torch.einsum("fctd,pfcodi->poti", self.rotations, outer)


class ByTaps(Responses):
    """Rotates each vector for each tap, so that all frequencies share one matrix product."""

    def forward(self, rows: Tensor) -> Tensor:
        images = self._rotated(rows) @ self.kernel.flatten(2).mT
        return images.view(self.count, -1, self.outputs)

    def backward(self, rows: Tensor) -> Tensor:
        by_tap = self._by_piece(rows) @ self.kernel.flatten(2)
        by_tap = by_tap.view(*self.batch, rows.shape[1], -1, self.inputs // 2)  # p, f, w, ct, i
        return (self.rotations.flatten(1, 2)[:, None].mT @ by_tap).view(self.count, -1, self.inputs)

    def slope(self, left: Tensor, right: Tensor) -> Tensor:
        return (self._by_piece(left).mT @ self._rotated(right)).view(self.kernel.shape)

    def _rotated(self, rows: Tensor) -> Tensor:
        """`[p, fwc, ti]`."""
        parts = rows.reshape(*self.batch, -1, 2, self.inputs // 2)  # p, f, w, d, i
        rotated = self.rotations.flatten(1, 2)[:, None] @ parts
        return rotated.view(len(self.kernel), -1, self.kernel[0, 0].numel())

    def _by_piece(self, rows: Tensor) -> Tensor:
        """`[p, fwc, o]`."""
        return rows.reshape(len(self.kernel), -1, self.outputs // 2)


def responses(kernel: Tensor, angles: Tensor | None) -> Responses:
    """At the frequencies for which `angles`, `[f, t]`, holds ω·t. A matrix has none."""
    if angles is None:
        return Formed(kernel, kernel.new_ones(1, 1, 1, 1))
    cos, sin = angles.cos(), angles.sin()
    rotations = torch.stack([torch.stack([cos, sin], -1), torch.stack([-sin, cos], -1)], 1)
    _, outputs, taps, _ = kernel.shape
    kind = Formed if 2 * outputs <= taps else ByTaps  # whichever takes less memory
    return kind(kernel, rotations.to(kernel.dtype).to(kernel.device))


def _times(matrices: Tensor) -> Callable[[Tensor], Tensor]:
    """rows @ matrices. A CPU gives a thin product one thread, so a lone matrix goes in parts."""
    parts = math.gcd(torch.get_num_threads(), *matrices.shape[1:])
    if len(matrices) > 1 or parts == 1 or not matrices.is_cpu:
        return lambda rows: rows.bmm(matrices)
    if matrices.is_contiguous():
        runs = matrices.view(parts, -1, matrices.shape[2])
        return lambda rows: rows[0].unflatten(1, (parts, -1)).transpose(0, 1).bmm(runs).sum(0, True)
    runs = matrices[0].unflatten(1, (parts, -1)).transpose(0, 1)
    return lambda rows: rows.expand(parts, -1, -1).bmm(runs).transpose(0, 1).flatten(1)[None]
