"""The largest singular values of a batch of matrices, by block Lanczos from a random start.

It keeps no vectors from earlier calls, so weights cannot grow in a direction that it has stopped
looking in, and a resumed run repeats an unbroken one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Triplets(NamedTuple):
    """`matrices @ right = left × values`, with orthonormal columns. No value is overestimated."""

    left: Tensor
    values: Tensor
    right: Tensor


class Run(NamedTuple):
    """`depth` products, with `width` vectors each."""

    width: int
    depth: int
    exact_up_to: int
    """With no more rows or columns than this, finding all values costs no more."""


def largest_triplets(matrices: Tensor, run: Run, generator: torch.Generator) -> Triplets:
    count, rows, size = matrices.shape
    if rows < size:
        right, values, left = largest_triplets(matrices.mT, run, generator)
        return Triplets(left.conj(), values, right.conj())
    if size <= run.exact_up_to:
        basis, images = None, matrices
    else:
        noise = torch.randn(run.depth, count, run.width, size, generator=generator, device="cpu")
        basis, images = _krylov(matrices, noise.mul_(1e-5).to(matrices))
    gram = (images.mH @ images).cpu()  # a GPU is slow at small eigenproblems
    trace = gram.diagonal(0, -2, -1).real.sum(-1, keepdim=True).clamp(min=1e-30)
    # Some LAPACKs fail on tiny entries. A NaN stays out of it, and returns with the trace.
    squares, mix = torch.linalg.eigh(
        (gram / trace[..., None]).where(trace.isfinite()[..., None], 0)
    )
    values = (squares.relu() * trace).sqrt().to(matrices.device)
    mix = mix.to(matrices.device)
    left = images @ (mix * values.clamp(min=1e-18).reciprocal().unsqueeze(-2))
    return Triplets(left, values, mix if basis is None else basis @ mix)


def _krylov(matrices: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis, and its image. Both are built as rows, which multiply faster."""
    depth, count, width, size = noise.shape
    basis = matrices.new_empty(count, depth * width, size)
    forward, backward = _times(matrices.mT), _times(matrices)
    basis[:, :width] = block = _orthonormal(noise[0])
    images = [forward(block)]
    to_unit_size = _lengths(images[0]).square().clamp(min=1e-30).reciprocal()
    for i in range(1, depth):
        # The noise carries on where the space runs out, as it does for equal values.
        block = noise[i] + backward((images[-1] * to_unit_size).conj_physical())
        block, known = block.conj_physical(), basis[:, : i * width]
        for is_last in (False, True):  # the first pass may cancel nearly all of the block
            overlaps = block.conj_physical().bmm(known.mT).conj_physical()
            block = block.baddbmm(overlaps, known, alpha=-1)
            block = _orthonormal(block) if is_last or width > 1 else block
        basis[:, i * width : (i + 1) * width] = block
        images.append(forward(block))
    return basis.mT, torch.cat(images, 1).mT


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


def _orthonormal(rows: Tensor) -> Tensor:
    if rows.shape[-2] == 1:
        return rows * _lengths(rows).reciprocal()
    return torch.linalg.qr(rows.mT).Q.mT


def _lengths(rows: Tensor) -> Tensor:
    real = torch.view_as_real(rows).flatten(-2) if rows.is_complex() else rows  # far quicker
    return torch.linalg.vector_norm(real, dim=-1, keepdim=True)
