"""The largest singular values of a batch of matrices, by block Lanczos from a random start.

It keeps no vectors from earlier steps, so weights cannot grow in a direction that it has stopped
looking in, and a resumed run repeats an unbroken one.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_normnets.constraints.gains.responses import Formed, Responses

Product = Callable[[Tensor], Tensor]


class Triplets(NamedTuple):
    """`forward(right) = values × left`, with orthonormal rows. No value is overestimated."""

    left: Tensor
    values: Tensor
    """`[matrices, found]`, the largest last."""
    right: Tensor


class Run(NamedTuple):
    """`depth` products, with `width` vectors each."""

    width: int
    depth: int
    exact_up_to: int = 0
    """With no more rows or columns than this, finding all values costs no more."""


def largest_triplets(of: Responses, run: Run, generator: torch.Generator) -> Triplets:
    is_wide, size = of.outputs < of.inputs, min(of.outputs, of.inputs)
    forward, backward = (of.backward, of.forward) if is_wide else (of.forward, of.backward)
    if isinstance(of, Formed) and size <= run.exact_up_to:
        basis, images = None, of.matrices if is_wide else of.matrices.mT
    else:
        depth = min(run.depth, size // of.parts)  # there are no more distinct values
        noise = torch.randn(depth, of.count, run.width, size, generator=generator, device="cpu")
        basis, images = _krylov(forward, backward, noise.mul_(1e-5).to(of.kernel))
    gram = (images @ images.mT).cpu()  # a GPU is slow at small eigenproblems
    trace = gram.diagonal(0, -2, -1).sum(-1, keepdim=True).clamp(min=1e-30)
    # Some LAPACKs fail on tiny entries. A NaN stays out of it, and returns with the trace.
    squares, mix = torch.linalg.eigh(
        (gram / trace[..., None]).where(trace.isfinite()[..., None], 0)
    )
    values, mix = (squares.relu() * trace).sqrt().to(images.device), mix.mT.to(images.device)
    far = (mix / values.clamp(min=1e-18)[..., None]) @ images
    near = mix if basis is None else mix @ basis
    return Triplets(near, values, far) if is_wide else Triplets(far, values, near)


def _krylov(forward: Product, backward: Product, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An orthonormal basis, and its image."""
    depth, count, width, size = noise.shape
    basis = noise.new_empty(count, depth * width, size)
    basis[:, :width] = block = _orthonormal(noise[0])
    images = [forward(block)]
    to_unit_size = images[0].square().sum(-1, keepdim=True).clamp(min=1e-30).reciprocal()
    for i in range(1, depth):
        # The noise carries on where the space runs out, as it does for equal values.
        block, known = noise[i] + backward(images[-1] * to_unit_size), basis[:, : i * width]
        for is_last in (False, True):  # the first pass may cancel nearly all of the block
            block = block.baddbmm(block.bmm(known.mT), known, alpha=-1)
            block = _orthonormal(block) if is_last or width > 1 else block
        basis[:, i * width : (i + 1) * width] = block
        images.append(forward(block))
    return basis, torch.cat(images, 1)


def _orthonormal(rows: Tensor) -> Tensor:
    if rows.shape[-2] == 1:
        return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return torch.linalg.qr(rows.mT).Q.mT
