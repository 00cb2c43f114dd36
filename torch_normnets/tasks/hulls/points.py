"""Checks of the labelled points that a norm is fitted to."""

from torch import Tensor, nn


def check_shapes(x: Tensor, target: Tensor) -> None:
    if x.ndim < 2 or x.shape[:-1] != target.shape:
        raise ValueError(
            f"Expected points [N, features] and one target each, [N], but got {list(x.shape)} and "
            f"{list(target.shape)}."
        )


def check_points(head: nn.Module, x: Tensor, target: Tensor) -> None:
    if getattr(head, "in_features", x.shape[1]) != x.shape[1]:
        raise ValueError(f"The head has in_features={head.in_features}, but x has {x.shape[1]}.")
    bad = ~(x.isfinite().all(1) & target.isfinite())
    if bad.any():
        raise ValueError(
            f"Row {bad.nonzero()[0].item()} of the data is not finite. Remove such rows."
        )
    if not (x.any() and target.sum() > 0):
        raise ValueError(
            "A norm needs points other than zero, and targets that are mostly positive."
        )
