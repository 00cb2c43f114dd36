"""The largest singular values of a batch of matrices, by block Lanczos from a random start.

It keeps no vectors from earlier calls, so weights cannot grow in a direction that it has stopped
looking in, and a resumed run repeats an unbroken one.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Triplets(NamedTuple):
    """`matrices @ right = left × values`, with orthonormal columns. No value is overestimated."""

    left: Tensor
    values: Tensor
    right: Tensor


def largest_triplets(
    matrices: Tensor, width: int, depth: int, generator: torch.Generator
) -> Triplets:
    """From `depth` products with `width` vectors each."""
    count, rows, size = matrices.shape
    if rows < size:
        right, values, left = largest_triplets(matrices.mH, width, depth, generator)
        return Triplets(left, values, right)
    if is_exact(size, width, depth):
        basis, images = None, matrices
    else:
        noise = torch.randn(depth, count, width, size, generator=generator, device="cpu")
        basis, images = _krylov(matrices, noise.to(matrices))
    gram = (images.mH @ images).cpu()  # a GPU is slow at small eigenproblems
    is_finite = gram.isfinite().all(-1)
    squares, mix = torch.linalg.eigh(gram.where(is_finite[..., None], 0))
    squares = squares.where(is_finite.all(-1, keepdim=True), torch.nan)
    values, mix = squares.relu().sqrt().to(matrices.device), mix.to(matrices.device)
    left = images @ (mix / values.clamp(min=1e-18).unsqueeze(-2))
    return Triplets(left, values, mix if basis is None else basis @ mix)


def is_exact(size: int, width: int, depth: int) -> bool:
    """Up to this many rows or columns, all values cost no more than the search for a few."""
    return size <= width * depth or (width > 1 and size <= 64)


def _krylov(matrices: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis, and its image. Both are built as rows, which multiply faster."""
    depth, count, width, size = noise.shape
    basis = matrices.new_empty(count, depth * width, size)
    images: list[Tensor] = []
    block = noise[0]
    forward, backward = matrices.mH.resolve_conj(), matrices.resolve_conj()
    for i in range(depth):
        known = basis[:, : i * width]
        if i:  # the noise carries on where the space runs out, as it does for equal values
            block = images[-1] @ backward
            block = block / block.abs().amax(-1, keepdim=True).clamp(min=1e-30) + 1e-5 * noise[i]
        for _ in range(2 if i else 1):  # the first pass may cancel nearly all of the block
            block = _orthonormal(block - block @ known.mH @ known)
        basis[:, i * width : (i + 1) * width] = block
        images.append(block @ forward)
    return basis.mH, torch.cat(images, 1).mH


def _orthonormal(rows: Tensor) -> Tensor:
    if rows.shape[-2] == 1:
        return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return torch.linalg.qr(rows.mT).Q.mT
