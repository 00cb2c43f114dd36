"""What the training points tell us before the first step: scales, a start, and more labels."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from torch_normnets.norms import Norm, PolyhedralNorm
from torch_normnets.tasks.hulls import polytopes
from torch_normnets.tasks.hulls.spline import spline_tangents
from torch_normnets.tasks.hulls.whitening import Basis, whitening

_EXTRA_POINTS = 384
_PROBES = 4096
SPLINE_DIM = 2
"""In more dimensions the spline makes the fit worse."""


@dataclass(frozen=True)
class Recipe:
    """`x` and `target` are what the last phase fits; None if the data is too large to hold."""

    label_scale: float
    basis: Basis
    """The weight that measures whitened inputs in units of `label_scale`."""
    x: Tensor | None
    target: Tensor | None
    facets: Tensor | None = None
    """A start for a `PolyhedralNorm`."""
    relabelled: bool = False
    """Whether `x` and `target` come from polytopes, and replace the batches in every phase."""

    @torch.no_grad()
    def initialise(self, head: nn.Module, x: Tensor, target: Tensor) -> None:
        """Give the head the scale of the data, unless it fits the data already."""
        if not isinstance(head, Norm) or head.weight is None or not head.weight.requires_grad:
            return
        weight, x, target = head.weight, x.to(head.weight), target.to(head.weight)
        if (
            self.facets is None
            and (head(x) - target).square().mean() < 1e-2 * target.square().mean()
        ):
            return
        head.output_gain = 1  # the weight takes the scale
        if head.definite:  # the floor is in the inputs' own units, and must not swamp the rest
            least = 1e-3 * self.basis.least_stretch()
            head.raw_floor.clamp_(max=torch.tensor(min(least, 1.0)).expm1().log().item())
        if self.facets is not None:
            weight.copy_(self.facets)
            return
        if type(head) is PolyhedralNorm:  # a short facet would never be the largest
            weight.copy_(nn.functional.normalize(weight))
        weight.copy_(weight / weight.square().mean().sqrt() @ self.basis.to(weight))
        gain = target.mean() / head(x).mean()
        weight.mul_(gain if gain.isfinite() else 1)


def plan(head: nn.Module, x: Tensor, target: Tensor, is_whole: bool, use_polytopes: bool) -> Recipe:
    """`x` and `target` are the training set, or a sample of it."""
    x, target = x.cpu().double(), target.cpu().double()
    label_scale = target.square().mean().sqrt().item()
    matrix = whitening(x)
    held = (x, target) if is_whole else (None, None)
    recipe = Recipe(label_scale, matrix.transposed().scaled(label_scale), *held)
    if not (use_polytopes and isinstance(head, Norm) and x.shape[1] <= polytopes.MAX_DIM):
        return recipe
    is_polyhedral = type(head) is PolyhedralNorm
    is_small = is_whole and len(x) <= polytopes.MAX_POINTS
    if not (is_small or is_polyhedral):
        return recipe

    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(x), generator=generator)[: polytopes.MAX_POINTS]
    points, labels = x[rows] @ matrix, target[rows] / label_scale
    found = polytopes.fit_polytopes(points, labels, head.symmetric, generator)
    if not (is_polyhedral or found.certain):
        return recipe

    extra = _PROBES if is_polyhedral else _EXTRA_POINTS
    if not found.certain:  # then the fit is rough, and a few probes for each dimension suffice
        extra = min(extra, _PROBES // polytopes.MAX_DIM * max(1, x.shape[1] - 1))
    probes = torch.cat([points, _between(points, extra, generator)])
    tangents = found.tangents(probes)
    if not found.plausible and x.shape[1] <= SPLINE_DIM:
        # Few facets make sharp corners and a spline makes none, so their errors partly cancel.
        known = torch.cat([points, -points]) if head.symmetric else points
        tangents = (tangents + spline_tangents(known, found.norm(known), probes)) / 2
    if is_polyhedral:
        facets = polytopes.best_facets(probes, tangents, head.num_components, head.symmetric)
        recipe = replace(recipe, facets=facets @ recipe.basis)
    if is_small:
        x, target = probes @ matrix.inverse(), label_scale * (tangents * probes).sum(-1)
        recipe = replace(recipe, x=x, target=target, relabelled=True)
    return recipe


def _between(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Unit vectors in the part of space that the points cover."""
    first, second = points[torch.randint(len(points), (2, count), generator=generator)]
    share = torch.rand(count, 1, generator=generator, dtype=points.dtype)
    jitter = torch.randn(first.shape, generator=generator, dtype=points.dtype)
    return nn.functional.normalize(first.lerp(second, share) + 0.1 * jitter)
