"""A polytope's norm from labelled points, by search and with no training."""

import torch
from torch import Tensor

from torch_normnets.norms import PolyhedralNorm
from torch_normnets.tasks.hulls.points import check_points, check_shapes
from torch_normnets.tasks.hulls.polytopes import MAX_DIM
from torch_normnets.tasks.hulls.recipe import plan


def fit_polytope(
    x: Tensor, target: Tensor, *, facets: int | None = None, symmetric: bool = False
) -> PolyhedralNorm:
    """Search for a polytope with few facets whose norm explains the labels. No gradient is taken.

    It is exact when the labels come from a polytope and each facet has enough points. With noise,
    or in more than about three dimensions, `fit_norm` of a `DeepNorm` or `WideNorm` does better.

    Args:
        x: Points `[..., features]`, with at most 8 features. Of more than 512, a sample is used.
        target: Their norms `[...]`.
        facets: See `PolyhedralNorm`, also for `symmetric`.

    Returns:
        A norm on the device and in the precision of `x`.

    Example:
        >>> x = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
        >>> round(fit_polytope(x, x.abs().sum(-1))(torch.tensor([3.0, -4.0])).item(), 3)
        7.0
    """
    x = torch.as_tensor(x).detach()
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    target = torch.as_tensor(target).detach().to(x)
    check_shapes(x, target)
    x, target = x.reshape(-1, x.shape[-1]), target.flatten()
    if x.shape[1] > MAX_DIM:
        raise ValueError(
            f"The search takes at most {MAX_DIM} features, but x has {x.shape[1]}. Use fit_norm."
        )
    options = {"facets": facets, "symmetric": symmetric, "device": x.device, "dtype": x.dtype}
    head = PolyhedralNorm(x.shape[1], **options)  # type: ignore[arg-type]
    check_points(head, x, target)
    plan(head, x, target, is_whole=False, use_polytopes=True).initialise(head, x, target)
    return head
