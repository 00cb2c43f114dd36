"""A smooth guess at a norm between the directions in which it is known."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

_RIDGE = 1e-8


@torch.enable_grad()
def spline_tangents(points: Tensor, norms: Tensor, queries: Tensor) -> Tensor:
    """The guess's gradient at each query. Its product with the query is the guess itself.

    The guess is the mean of a Gaussian process on the unit sphere: homogeneous, but not convex.
    """
    lengths = points.norm(dim=1)
    directions, heights = normalize(points[lengths > 0]), (norms / lengths)[lengths > 0]
    covariance = _kernel(directions, directions) + _RIDGE * torch.eye(len(directions))
    weights, queries = torch.linalg.solve(covariance, heights), queries.detach().requires_grad_()
    guess = _kernel(normalize(queries), directions) @ weights * queries.norm(dim=1)
    return torch.autograd.grad(guess.sum(), queries)[0]


def _kernel(a: Tensor, b: Tensor) -> Tensor:
    """Matérn 3/2, around a trend that is any shifted ellipsoid."""
    gaps, cosines = torch.cdist(a, b), a @ b.T
    return (1 + gaps) * (-gaps).exp() + 10 + 10 * cosines + cosines**2
