"""Keeps gradients from changing the lengths of weights."""

from collections.abc import Sequence

import torch

from torch_normnets.constraints.selection import Per, bound_together
from torch_normnets.constraints.weights import Weight


@torch.no_grad()
def remove_radial_gradient(weights: Sequence[Weight], per: Per) -> None:
    """Subtract from each group's gradient its part along the group's weights."""
    for members in bound_together(weights, per):
        moved = [(w, w.masked(), w.tensor.grad) for w in members if w.tensor.grad is not None]
        if not moved:
            continue
        dots = [weight.unit_dots(grad, point) for weight, point, grad in moved]
        squares = [weight.unit_norms(weight.masked(), 2).square() for weight in members]
        if per != "unit":
            dots, squares = [torch.cat(dots).sum()], [torch.cat(squares).sum()]
        along = dots[0] / squares[0].clamp(min=1e-30)
        for weight, point, grad in moved:
            grad.addcmul_(point, weight.spread(along), value=-1)
