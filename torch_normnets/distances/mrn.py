"""Metric Residual Networks (Liu, Feng, Liu and Stone, 2023)."""

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.distances.base import Distance
from torch_normnets.norms.layout import as_rows, difference, features_last, in_memory_order
from torch_normnets.norms.reductions import largest, length

_OUTPUTS = 16


class MRN(Distance):
    """‖f(x) − f(y)‖₂ + relu(maxⱼ(g(y) − g(x))ⱼ), averaged over `groups` slices of the features.

    By default f is the first half of a slice and g is the rest: your encoder plays the part of the
    paper's two networks, and the head learns only its gain. Each term is a quasimetric for any f
    and g, because the first is not squared.

    Args:
        in_features: Size of the last axis of the inputs.
        groups: Number of slices. It must divide `in_features`, and leave two features or more each.
        hidden: Makes f and g two networks inside the head, each with this many hidden units and
            16 outputs for each group. The paper uses 176.
        symmetric: See `Distance`, also for `definite` and `learn_gain`.

    Example:
        >>> MRN(4)(torch.zeros(4), torch.tensor([3.0, 4.0, -7.0, 2.0])).item()  # 5 + 2
        7.0
    """

    axioms = Distance.axioms | {"homogeneous"}
    _is_featurewise = True

    def __init__(
        self,
        in_features: int,
        *,
        groups: int = 1,
        hidden: int | None = None,
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments.count("groups", groups)
        if hidden is None and arguments.divisor("groups", groups, in_features, 1) == in_features:
            raise ValueError(
                f"Each group needs two features or more, but in_features={in_features} and "
                f"groups={groups}. Use more features or fewer groups."
            )
        super().__init__(
            in_features,
            components=groups,
            pooling="mean",
            symmetric=symmetric,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )
        self.hidden = hidden
        if hidden is not None:
            self.axioms = Distance.axioms
            self.pair_width = 2 * _OUTPUTS * groups
            width = arguments.count("hidden", hidden)
            self.first = nn.Linear(in_features, 2 * width, device=device, dtype=dtype)
            # A last bias would cancel in every difference.
            self.last = nn.Parameter(self.first.weight.new_empty(2, width, _OUTPUTS * groups))
            self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.hidden is not None:
            self.first.reset_parameters()
            nn.init.normal_(self.last, std=(2 * self.hidden) ** -0.5)

    def embed(self, x: Tensor) -> Tensor:
        if self.hidden is None:
            return x
        rows = as_rows(x)
        halves = zip(self.first(rows).relu_().chunk(2, -1), self.last, strict=True)
        f, g = (
            (units @ last).unflatten(-1, (self.num_components, _OUTPUTS)) for units, last in halves
        )
        return torch.cat([f, g], -1).view(*x.shape[:-1], self.pair_width)

    def components(self, x: Tensor, y: Tensor) -> Tensor:
        size = x.shape[-1] // self.num_components
        step, dim = in_memory_order(difference(x, y))
        slices = step.unflatten(dim, (self.num_components, size))
        f, g = slices.split_with_sizes([size // 2, size - size // 2], dim)
        return features_last(length(f, dim) + largest(g, dim).relu(), dim)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, groups={self.num_components}, hidden={self.hidden}"

    def _embeds(self) -> bool:
        return self.hidden is not None or type(self).embed is not MRN.embed
