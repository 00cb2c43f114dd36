"""The Deep Norm of Pitis et al. (2020)."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from torch_normnets import arguments
from torch_normnets.norms.base import Norm
from torch_normnets.norms.layout import as_rows, difference
from torch_normnets.norms.pooling import PoolingKind

Activation = Literal["relu", "maxrelu"]


class DeepNorm(Norm):
    """h₁ = g(U₁x), hᵢ = g(|Wᵢ| hᵢ₋₁ + Uᵢx); the last layer's units are the components.

    There are no biases, |Wᵢ| ≥ 0, and g is convex, non-decreasing and homogeneous, so every unit is
    convex and homogeneous. The last g is always a ReLU, which makes them non-negative.

    Args:
        in_features: Size of the last axis of the input.
        hidden: Width of each layer.
        activation: `"relu"`, or `"maxrelu"`, which maps a pair of units (a, b) to
            (max(a, b), |α| relu(a) + |β| relu(b)) and so needs even widths.
        pooling: See `Norm`, also for `symmetric`, `definite` and `learn_gain`.

    Example:
        >>> norm = DeepNorm(8, hidden=(32, 32), symmetric=True)
        >>> x = torch.randn(5, 8)
        >>> torch.allclose(norm(-2 * x), 2 * norm(x))
        True
    """

    weight: nn.Parameter

    def __init__(
        self,
        in_features: int,
        *,
        hidden: Sequence[int] = (64, 64, 64),
        activation: Activation = "relu",
        pooling: PoolingKind = "maxmean",
        symmetric: bool = False,
        definite: bool = False,
        learn_gain: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        hidden = arguments.widths("hidden", hidden)
        arguments.one_of("activation", activation, get_args(Activation))
        paired = hidden[:-1] if activation == "maxrelu" else ()
        if any(width % 2 for width in paired):
            raise ValueError(
                f'"maxrelu" pairs up units, so it needs even widths, but got {hidden}.'
            )
        super().__init__(
            in_features,
            embed_features=sum(hidden),  # every Uᵢ in one matrix
            components=hidden[-1],
            pooling=pooling,
            symmetric=symmetric,
            definite=definite,
            learn_gain=learn_gain,
            device=device,
            dtype=dtype,
        )
        self.hidden, self.activation = hidden, activation
        self.mixing = nn.ParameterList(
            torch.empty(after, before, device=device, dtype=dtype)
            for before, after in pairwise(hidden)
        )
        self.slopes = nn.ParameterList(
            torch.empty(width, device=device, dtype=dtype) for width in paired
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # Each layer doubles what it averages, so the start is smooth; U shrinks to make up for it.
        nn.init.normal_(self.weight, std=self.in_features**-0.5 / 2 ** (len(self.hidden) - 1.5))
        for mixing in self.mixing:
            nn.init.uniform_(mixing, 0, 4 / mixing.shape[1])
        for slopes in self.slopes:
            nn.init.constant_(slopes, 0.5)

    def components(self, z: Tensor) -> Tensor:
        return self._layers(iter(z.split_with_sizes(self.hidden, -1)), scratch=False)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hidden={self.hidden}, activation={self.activation!r}"

    def _formula_options(self) -> dict[str, Any]:
        return super()._formula_options() | {
            "hidden": [*self.hidden],
            "activation": self.activation,
        }

    def _block_components(self, x: Tensor, y: Tensor) -> Tensor:
        rows, columns = (z.split_with_sizes(self.hidden, -1) for z in (x[:, :, None], y[:, None]))
        return self._layers(map(difference, rows, columns), scratch=True)

    def _block_width(self, x: Tensor) -> int:
        return 2 * max(self.hidden)

    def _layers(self, skips: Iterator[Tensor], scratch: bool) -> Tensor:
        """`skips` gives each Uᵢx when it is needed; `scratch` lets them be overwritten."""
        h = self._activated(next(skips), 0, scratch)
        shape, h = h.shape[:-1], as_rows(h)
        # Autograd would copy a view that is overwritten.
        add = Tensor.addmm_ if scratch and not torch.is_grad_enabled() else Tensor.addmm
        for layer, (skip, mixing) in enumerate(zip(skips, self.mixing, strict=True), 1):
            total = add(as_rows(skip), h, mixing.abs().T)
            h = self._activated(total, layer, scratch=True)
        return h if len(shape) == 1 else h.view(*shape, self.num_components)

    def _activated(self, h: Tensor, layer: int, scratch: bool) -> Tensor:
        if self.activation == "maxrelu" and layer < len(self.hidden) - 1:
            return _max_relu(h, self.slopes[layer].abs())
        return h.relu_() if scratch else h.relu()


def _max_relu(h: Tensor, slopes: Tensor) -> Tensor:
    a, b = h.chunk(2, -1)
    rectified_a, rectified_b = (slopes * h.relu()).chunk(2, -1)
    return torch.cat([a + (b - a).relu(), rectified_a + rectified_b], -1)
