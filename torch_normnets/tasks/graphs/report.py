"""A model's error at every range."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_normnets.datamodules.ranges import Rows


class RangeReport(NamedTuple):
    """Mean relative errors, and the share of each source's ten nearest that the model finds."""

    all_pairs: float
    nearest_10: float
    next_90: float
    recall_10: float

    def shortfalls(self) -> Tensor:
        """The four figures such that lower is better, with 0 for a range that has no pairs."""
        return torch.tensor([*self[:3], 1 - self.recall_10], dtype=torch.float64).nan_to_num()


def mean_relative_error(predicted: Tensor, cost: Tensor) -> float:
    """Over the pairs whose cost is positive and finite. It waits for no other rank."""
    return (predicted.cpu().double() / cost - 1)[(cost > 0) & cost.isfinite()].abs().mean().item()


def near_figures(predicted: Tensor, rows: Rows) -> tuple[float, float, float]:
    """The last three figures of a `RangeReport`, from a model's table for these rows."""
    itself = rows.source[:, None]
    true, predicted = (t.cpu().scatter(1, itself, torch.inf) for t in (rows.cost, predicted))
    cost, nearest = true.topk(min(100, true.shape[1]), largest=False)
    near, ten = predicted.gather(1, nearest), cost[:, :10]
    found = true.gather(1, predicted.topk(ten.shape[1], largest=False).indices)
    # A node that ties with the tenth is as right as the tenth.
    hits = found.isfinite() & (found <= ten[:, -1:] * (1 + 1e-6))
    return (
        mean_relative_error(near[:, :10], ten),
        mean_relative_error(near[:, 10:], cost[:, 10:]),
        (hits.sum() / ten.isfinite().sum()).item(),
    )
