"""What the fits of graphs and of tables share: a soft gradient for the maximum, and Adam."""

from typing import Any

import torch
from torch import Tensor


class _SoftMaximum(torch.autograd.Function):
    """Written by hand, as autograd would fill and add two tables of the features' size."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, source: Tensor, target: Tensor, sharpness: Tensor
    ) -> Tensor:
        rises = features.index_select(0, target).sub_(features.index_select(0, source))
        largest = rises.amax(1, keepdim=True)
        # The clamp keeps subnormal numbers, which are slow, out of the shares.
        shares = rises.sub_(largest).mul_(sharpness[:, None]).clamp_(min=-30).softmax(1)
        ctx.save_for_backward(shares.to(features.dtype), source, target)
        ctx.shape = features.shape
        return largest.squeeze(1).relu()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        shares, source, target = ctx.saved_tensors
        pulls = shares * grad[:, None]
        total = pulls.new_zeros(ctx.shape).index_add_(0, target, pulls)
        return total.index_add_(0, source, pulls.neg_()), None, None, None


def soft_largest_rise(
    features: Tensor, source: Tensor, target: Tensor, sharpness: Tensor
) -> Tensor:
    """maxⱼ relu(yⱼ − xⱼ) for each pair, with the gradient of a log-sum-exp of that `sharpness`."""
    return _SoftMaximum.apply(features, source, target, sharpness)


def between(ends: tuple[float, float], progress: float) -> float:
    """A geometric schedule."""
    return ends[0] * (ends[1] / ends[0]) ** progress


def scheduled_adam(task: Any, lr: float, factor: Any) -> Any:
    """Adam on the task's parameters, at `lr` times `factor(step)`, as Lightning takes it."""
    # Under mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
    fused = not task.trainer.gradient_clip_val
    optimizer = torch.optim.Adam(task.parameters(), lr, betas=(0.9, 0.99), eps=1e-12, fused=fused)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor(step))
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]
