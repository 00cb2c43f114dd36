"""torchmetrics `Metric`s for learned distances. Their state is a few numbers, summed over ranks."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torch_normnets import arguments


class _Error(Metric):
    higher_is_better = False
    is_differentiable = False
    full_state_update = False


class _Mean(_Error):
    """The mean of some values, weighted by count and not by batch."""

    total: Tensor
    count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.tensor(0.0, dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def compute(self) -> Tensor:
        return self.total / self.count


class RelativeError(_Mean):
    """The mean of |prediction − target| / target.

    Pairs whose target is zero or infinite have no relative error, and are left out.

    Example:
        >>> RelativeError()(torch.tensor([1.1, 1.4, 0.0]), torch.tensor([1.0, 2.0, 0.0]))
        tensor(0.2000)
    """

    def update(self, preds: Tensor, target: Tensor) -> None:
        ratios, counted = _ratios(preds, target)
        self.total = self.total + (ratios - 1).abs().where(counted, 0).sum()
        self.count = self.count + counted.sum()


class Distortion(_Error):
    """The largest ratio of prediction to target over the smallest: 1 if they are proportional.

    Pairs whose target is zero or infinite are left out.

    Example:
        >>> Distortion()(torch.tensor([2.0, 6.0]), torch.tensor([1.0, 2.0]))
        tensor(1.5000)
    """

    largest: Tensor
    smallest: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("largest", torch.tensor(-torch.inf).float(), dist_reduce_fx="max")
        self.add_state("smallest", torch.tensor(torch.inf).float(), dist_reduce_fx="min")

    def update(self, preds: Tensor, target: Tensor) -> None:
        ratios, counted = _ratios(preds, target)
        if ratios.numel():
            self.largest = self.largest.maximum(ratios.where(counted, -torch.inf).max())
            self.smallest = self.smallest.minimum(ratios.where(counted, torch.inf).min())

    def compute(self) -> Tensor:
        return self.largest / self.smallest


class TriangleViolations(_Mean):
    """The share of triples with d(x, z) > d(x, y) + d(y, z), or with a NaN.

    Args:
        tolerance: The relative excess that is put down to rounding. By default it is 1e-5, or twice
            the machine epsilon for half precision.

    Example:
        >>> d_xy, d_yz, d_xz = torch.tensor([[1.0, 1.0], [1.0, 1.0], [2.0, 4.0]])
        >>> TriangleViolations()(d_xy, d_yz, d_xz)
        tensor(0.5000)
    """

    def __init__(self, *, tolerance: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tolerance = tolerance and arguments.non_negative("tolerance", tolerance)

    def update(self, d_xy: Tensor, d_yz: Tensor, d_xz: Tensor) -> None:
        _check_shapes(d_xy, d_yz, d_xz)
        rounding = max(1e-5, 2 * torch.finfo(torch.result_type(d_xz, 1.0)).eps)
        detour = _widened(d_xy) + _widened(d_yz)
        slack = (rounding if self.tolerance is None else self.tolerance) * detour.abs()
        self.total = self.total + (~(d_xz <= detour + slack.nan_to_num(0))).sum()
        self.count = self.count + d_xz.numel()


def _ratios(preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    _check_shapes(preds, target)
    return _widened(preds) / _widened(target), (target != 0) & ~target.isinf()


def _widened(x: Tensor) -> Tensor:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32))


def _check_shapes(*tensors: Tensor) -> None:
    if len({tensor.shape for tensor in tensors}) > 1:
        shapes = " and ".join(str(list(tensor.shape)) for tensor in tensors)
        raise ValueError(f"Expected one distance for each pair in each argument, but got {shapes}.")
