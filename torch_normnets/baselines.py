"""An unconstrained network, to compare the heads with."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torch_normnets import arguments


class MLP(nn.Module):
    """A ReLU network, `[..., in_features] -> [...]`. It is not a `Norm` and guarantees nothing.

    Example:
        >>> MLP(2, hidden=(16, 16))(torch.randn(5, 2)).shape
        torch.Size([5])
    """

    def __init__(
        self,
        in_features: int,
        *,
        hidden: Sequence[int] = (64, 64, 64),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = arguments.count("in_features", in_features)
        self.hidden = arguments.widths("hidden", hidden)
        sizes = (in_features, *self.hidden, 1)
        self.layers = nn.ModuleList(
            nn.Linear(before, after, device=device, dtype=dtype)
            for before, after in pairwise(sizes)
        )

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"MLP has in_features={self.in_features}, but got the shape {list(x.shape)}."
            )
        *hidden, last = self.layers
        for layer in hidden:
            x = layer(x).relu()
        return last(x).squeeze(-1)
