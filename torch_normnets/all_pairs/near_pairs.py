"""Pairs of points that are too near to embed before they are subtracted."""

import torch
from torch import Tensor


def centred(points: Tensor) -> Tensor:
    """Sets `[B, P, F]` moved to the origin, where the fewest pairs count as near."""
    return points - points.detach().nan_to_num(0, 0, 0).mean(1, keepdim=True)


def zero_where_equal(values: Tensor, step: Tensor) -> Tensor:
    """A matrix product may round equal rows differently, which would put them a little apart."""
    return values * step.detach().abs().amax(-1).sign_()


def near_pairs(x: Tensor, y: Tensor) -> Tensor:
    """Indices `[K, 3]` of the pairs with ‖y − x‖² ≤ (‖x‖² + ‖y‖²) / 128, or with a NaN.

    Embedding the other pairs before subtracting them costs at most one decimal digit.
    """
    x, y = x.detach(), y.detach()
    x_part, y_part = torch.linalg.vecdot(x, x).mul_(127 / 256), torch.linalg.vecdot(y, y)
    margin = torch.baddbmm(y_part.unsqueeze(1), x, y.mT, beta=-127 / 256)
    # Most rows have no near pair, and a maximum finds that much faster than a mask does.
    suspects = (~(margin.amax(-1) < x_part)).nonzero()
    if len(suspects) == 0:
        return suspects
    batch, row = suspects.unbind(1)
    found, column = (~(margin[batch, row] < x_part[batch, row, None])).nonzero().unbind(1)
    return torch.stack([batch[found], row[found], column], dim=1)
