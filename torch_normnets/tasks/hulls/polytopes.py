"""Finds small polytopes whose norm explains labelled points, without gradient descent.

Descent on a maximum leaves most facets dead and the rest short of the corners. Here each of several
searches starts with a supporting plane at every point, drops the least useful one again and again,
refits the rest by least squares, and keeps the size that the Bayesian information criterion
prefers. The mean of their norms is a norm, and hedges where the points leave a corner open.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

MAX_POINTS = 512
MAX_DIM = 8
_SEARCHES = 16
_CERTAIN = 0.5
_PLAUSIBLE = 0.8
_EXACT = 1e-12
"""A mean squared error that is only the rounding of float32 labels of size 1."""


@dataclass(frozen=True)
class Polytopes:
    """`facets` is `[searches, K, dim]`, padded with zeros.

    `compression` is the numbers that they need for each point if they fit exactly, and else inf.
    """

    facets: Tensor
    compression: float
    mirrored: bool = False
    """Whether they were fitted to the points' mirror images too."""

    @property
    def certain(self) -> bool:
        """An exact fit with half as many numbers as points does not happen by chance."""
        return self.compression <= _CERTAIN

    @property
    def plausible(self) -> bool:
        """Even a less economical exact fit is no accident if it holds for mirror images too."""
        return self.compression <= (_PLAUSIBLE if self.mirrored else _CERTAIN)

    def tangents(self, x: Tensor) -> Tensor:
        """The gradient of the mean norm at each point. Its product with the point is the norm."""
        values, winners = (x @ self.facets.mT).max(-1)
        return (self.facets.take_along_dim(winners[..., None], 1) * (values > 0)[..., None]).mean(0)

    def norm(self, x: Tensor) -> Tensor:
        return (self.tangents(x) * x).sum(-1)


def best_facets(probes: Tensor, tangents: Tensor, count: int, symmetric: bool) -> Tensor:
    """`count` of a norm's tangents whose maximum is near it: each closes the widest gap left."""
    truth = (tangents * probes).sum(-1)
    gaps, facets = truth.clone(), tangents.new_zeros(count, probes.shape[1])
    for facet in facets:
        widest = gaps.argmax()
        if gaps[widest] < 1e-12:
            break
        values = probes @ tangents[widest]
        values = values.abs() if symmetric else values
        # Where the guess is not convex, its tangent cuts through it elsewhere.
        overshoot = (values / truth).where(truth > 0, 0).max().clamp(min=1)
        facet.copy_(tangents[widest] / overshoot)
        gaps = gaps.minimum(truth - values / overshoot).index_fill_(0, widest, 0)
    return facets


def fit_polytopes(x: Tensor, y: Tensor, symmetric: bool, generator: Generator) -> Polytopes:
    """For float64 points that are whitened, and labels of size about 1.

    Symmetry is assumed if asked for, or if the points and their mirror images have an exact and
    economical fit, which those of an asymmetric norm do not.
    """
    plain = None if symmetric else _search(x, y, generator)
    if plain and not 0.25 < plain.compression < math.inf:  # beyond doubt, or not exact
        return plain
    mirrored = replace(_search(torch.cat([x, -x]), y.repeat(2), generator), mirrored=True)
    if plain is None or (mirrored.plausible and mirrored.compression <= plain.compression):
        return mirrored
    return plain


def _search(x: Tensor, y: Tensor, generator: Generator) -> Polytopes:
    count, dim = x.shape
    outer = (x[:, :, None] * x[:, None]).flatten(1)
    facets = _supporting_planes(x, y, outer, generator)
    path, scores, errors = [], [], []
    while facets.shape[1] > 1:
        size = facets.shape[1]
        for _ in range(2 if size <= 32 else 1):
            facets = _refitted(facets, x, y, outer)
        values = x @ facets.mT
        top, owners = values.topk(2)
        misses = (top - y[:, None]).square()
        path.append(facets)
        errors.append(misses[..., 0].mean(1))
        scores.append(count * (errors[-1] + _EXACT).log() + dim * size * math.log(count))

        harm = facets.new_zeros(_SEARCHES, size).scatter_add_(
            1, owners[..., 0], misses.diff()[..., 0]
        )
        # Among facets that others can stand in for, those through the fewest points go first.
        support = (values > top[..., :1] - 1e-6).sum(1) + torch.rand(
            harm.shape, generator=generator
        )
        order = (harm + 1e-11 * support).argsort(1)
        facets = facets.take_along_dim(order[:, max(1, (size - 24) // 8) :, None], 1)

    best = torch.stack(scores).argmin(0)
    sizes = torch.tensor([step.shape[1] for step in path])[best]
    exact = torch.stack(errors).gather(0, best[None])[0] < _EXACT
    compression = dim * sizes[exact].min().item() / count if exact.any() else math.inf
    certain = compression <= _CERTAIN
    members = (exact & (sizes == sizes[exact].min())) if certain else torch.ones_like(exact)
    chosen = [path[best[member]][member] for member in members.nonzero()[:, 0]]
    return Polytopes(torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True), compression)


def _supporting_planes(x: Tensor, y: Tensor, outer: Tensor, generator: Generator) -> Tensor:
    """Random planes that each touch one point and exceed no label, by penalised Newton steps."""
    count = min(128, max(48, len(x)))
    orders = [torch.randperm(max(count, len(x)), generator=generator) for _ in range(_SEARCHES)]
    touched = torch.stack(orders)[:, :count] % len(x)
    guess = x[touched] * (y[touched] / x[touched].square().sum(-1).clamp(min=1e-30))[..., None]
    noise = torch.randn(guess.shape, generator=generator, dtype=x.dtype)
    planes = guess = guess + 0.3 * guess.norm(dim=-1, keepdim=True) * noise
    own = 3 * torch.nn.functional.one_hot(touched, len(x)).to(x.dtype)
    for step in range(14):
        weights = own + (planes @ x.T > y)
        planes = _least_squares(weights, x, y, outer, guess, max(0.3**step, 1e-6))
    return planes


def _refitted(facets: Tensor, x: Tensor, y: Tensor, outer: Tensor) -> Tensor:
    """Fit each facet to the points at which it is the maximum."""
    values = x @ facets.mT
    owned = torch.zeros_like(values).scatter_(-1, values.argmax(-1, keepdim=True), 1)
    return _least_squares(owned.mT, x, y, outer, facets, 1e-7)


def _least_squares(
    weights: Tensor, x: Tensor, y: Tensor, outer: Tensor, prior: Tensor, ridge: float
) -> Tensor:
    """Minimise Σ weight (a·x − y)² + ridge ‖a − prior‖² for each row of `weights`."""
    dim = x.shape[1]
    gram = (weights @ outer).unflatten(-1, (dim, dim))
    # Solving for the change keeps the rounding error in proportion to the residual.
    slope = weights @ (x * y[:, None]) - (gram @ prior[..., None])[..., 0]
    return prior + torch.linalg.solve(gram + ridge * torch.eye(dim, dtype=x.dtype), slope)
