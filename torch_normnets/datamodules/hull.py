"""Norms whose unit ball is a convex hull."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import ConvexHull
from scipy.stats import truncnorm
from torch import Tensor

from torch_normnets import arguments

Shape = Literal["square", "diamond", "symmetric", "asymmetric"]
Points = Sequence[Sequence[float]] | NDArray[np.floating] | Tensor

MAX_HULL_DIM = 9
"""Facets multiply about sixfold with each dimension, and beyond this qhull takes minutes."""

MAX_HULL_POINTS = {4: 1_000_000, 5: 100_000, 6: 20_000, 7: 4_000, 8: 1_000, 9: 500}
"""By dimension: so many points on a sphere have a few million facets."""


class Hull:
    """The norm whose unit ball is a named shape, or the convex hull of some points.

    Example:
        >>> Hull([[2, 0], [0, 1], [-1, 0], [0, -1]]).norm(torch.tensor([[1.0, 0.0], [-3.0, 0.0]]))
        tensor([0.5000, 3.0000])
    """

    def __init__(self, shape: Shape | Points, dim: int | None = None, seed: int = 0) -> None:
        self.name = shape if isinstance(shape, str) else "points"
        self.facets: Tensor | None = None
        """Rows a such that the ball is a·x ≤ 1; None for the two shapes with a closed form."""
        if isinstance(shape, str):
            arguments.one_of("shape", shape, ("square", "diamond", "symmetric", "asymmetric"))
            self.dim = arguments.count("dim", 2 if dim is None else dim, minimum=2)
            if shape in ("symmetric", "asymmetric"):
                self.facets = _facets(_random_points(self.dim, shape == "symmetric", seed))
        else:
            points = _as_points(shape, dim)
            self.dim, self.facets = points.shape[1], _facets(points)

    def norm(self, x: Tensor) -> Tensor:
        """The exact norm, `[..., dim] -> [...]`."""
        x = torch.as_tensor(x)
        if x.ndim == 0 or x.shape[-1] != self.dim:
            raise ValueError(f"This hull has dim={self.dim}, but got points of shape {[*x.shape]}.")
        x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
        if self.facets is None:
            return x.abs().amax(-1) if self.name == "square" else x.abs().sum(-1)
        facets = self.facets.to(x)
        chunks = x.reshape(-1, self.dim).split(max(1, 2**21 // len(facets)))
        return torch.cat([(chunk @ facets.T).amax(-1) for chunk in chunks]).view(x.shape[:-1])


def _random_points(dim: int, symmetric: bool, seed: int) -> NDArray[np.float64]:
    """Clusters of truncated normal points around their mean, as in Pitis et al. (2020)."""
    _check_dim(dim)
    rng = np.random.default_rng(seed)
    clusters = [
        rng.uniform(-0.5, 0.5, dim)
        + rng.uniform(0.2, 0.6, dim)
        * truncnorm.rvs(-2, 2, size=(rng.integers(5, 51), dim), random_state=rng)
        for _ in range(rng.integers(3, 11))
    ]
    points = np.concatenate(clusters)
    points -= points.mean(0)
    if symmetric:
        upper = points[points[:, -1] > 0]
        points = np.concatenate([upper, -upper])
    return points


def _as_points(shape: Points, dim: int | None) -> NDArray[np.float64]:
    points = np.asarray(
        shape.detach().cpu().double() if isinstance(shape, Tensor) else shape, float
    )
    if points.ndim != 2 or points.shape[1] < 2 or not np.isfinite(points).all():
        raise ValueError(
            "shape must be a name, or finite points [count, dim] with dim >= 2, but got an array "
            f"of shape {list(points.shape)} with {np.sum(~np.isfinite(points))} non-finite entries."
        )
    if dim not in (None, points.shape[1]):
        raise ValueError(f"dim={dim}, but the points have {points.shape[1]} coordinates. Omit dim.")
    count, dim = points.shape
    _check_dim(dim)
    if count > MAX_HULL_POINTS.get(dim, count):
        raise ValueError(
            f"The hull of {count:,} points in {dim} dimensions may have too many facets to "
            f"compute; the limit is {MAX_HULL_POINTS[dim]:,} points. Pass a sample of them."
        )
    return points


def _check_dim(dim: int) -> None:
    if dim > MAX_HULL_DIM:
        raise ValueError(
            f"A hull in {dim} dimensions has too many facets to compute; the limit is "
            f'{MAX_HULL_DIM}. "square" and "diamond" work in any dimension.'
        )


def _facets(points: NDArray[np.float64]) -> Tensor:
    extent = np.abs(points).max(0, initial=np.finfo(float).tiny)
    scaled = points / extent
    if len(points) < 2 or np.linalg.matrix_rank(scaled - scaled[0], 1e-10) < points.shape[1]:
        raise ValueError(
            f"These {len(points)} points have a flat hull: they do not span {points.shape[1]} "
            "dimensions. Add points off their common line or plane."
        )
    equations = ConvexHull(scaled).equations
    if equations[:, -1].max() > -1e-9:
        raise ValueError(
            "The origin is not strictly inside the hull of these points, so they define no norm. "
            "Subtract their mean first."
        )
    return torch.from_numpy(equations[:, :-1] / -equations[:, -1:] / extent)
