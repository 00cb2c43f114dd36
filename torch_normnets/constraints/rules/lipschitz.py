"""A limit on how far each layer can stretch its input."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torch_normnets.constraints.gains import clipping
from torch_normnets.constraints.gains.maps import LinearMap, linear_map
from torch_normnets.constraints.rules.base import Clock, Step, WeightRule, summary
from torch_normnets.constraints.weights import precision
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.sharding import gathered
from torch_normnets.constraints.weights.weight import Weight

_TOLERANCE = 1.004
"""By how much two estimates of one gain may differ."""


class GainLimit(WeightRule):
    order = 3
    holds_limit = True

    def __init__(self, selection: Selection, max_value: float) -> None:
        super().__init__(selection)
        self.max_value = max_value
        self._clock = Clock()
        self._forms: dict[Weight, LinearMap] = {}

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        super().begin(model, optimizers, clock)
        self._clock = clock
        for weight in self.weights.selected:
            if not is_lazy(weight.tensor) and (weight.named or weight.tensor.requires_grad):
                self._form(weight)

    def end(self) -> None:
        super().end()
        self._forms = {}

    def after_step(self, step: Step) -> None:
        # With one start for all steps, weights could grow where that start is blind.
        self._clip(self.weights.moved_by(step.optimizer), seed=self._clock.done + 1)

    def enforce(self) -> None:
        self._clip(self.weights.scope, seed=0)

    def holds(self) -> bool:
        self.groups()
        gains = ((weight, self._gains(weight)) for weight in self.weights.scope)
        return not any((x > _TOLERANCE * self._limits(weight, x)).any() for weight, x in gains)

    def curves(self) -> dict[str, Tensor]:
        self.groups()
        gains = {weight: self._gains(weight) for weight in self.weights.scope}
        ratios = {w.name: x / w.first_norms for w, x in gains.items() if w.first_norms is not None}
        return summary("gain", {w.name: x for w, x in gains.items()}) | summary(
            "relative_gain", ratios
        )

    def first_norms(self, weights: Sequence[Weight]) -> dict[str, Tensor]:
        return {weight.name: self._gains(weight) for weight in weights}

    def _form(self, weight: Weight) -> LinearMap:
        if weight not in self._forms:
            tied = set(map(id, weight.keys.values()))
            users = [
                layer
                for layer in self.weights.model.modules()
                if not tied.isdisjoint(map(id, layer._parameters.values()))
            ]
            forms = {linear_map(self.owner, weight, layer) for layer in users}
            if len(forms) > 1:
                raise ValueError(
                    f"{self.owner} cannot bound the gain of {weight.name}: layers that share it "
                    "apply it in different ways. Leave it out with params=."
                )
            self._forms[weight] = forms.pop()
        return self._forms[weight]

    def _gains(self, weight: Weight) -> Tensor:
        """Of each block."""
        form, rows = self._form(weight), precision.at_least_single(weight.read_rows())
        with torch.autocast(rows.device.type, enabled=False):
            gains = clipping.gains(form, form.kernel(rows), torch.Generator().manual_seed(0))
        blocks = self._blocks(weight).to(gains.device)
        return gains.new_zeros(weight.blocks).scatter_reduce_(0, blocks, gains, "amax")

    def _limits(self, weight: Weight, like: Tensor) -> Tensor:
        """Of each block."""
        first = like.new_ones(weight.blocks) if weight.first_norms is None else weight.first_norms
        return self.max_value * first.to(like)

    def _blocks(self, weight: Weight) -> Tensor:
        """Of each piece."""
        stride = weight.units // self._form(weight).pieces
        return weight.block_of(torch.arange(0, weight.units, stride, device="cpu"))

    def _clip(self, weights: Sequence[Weight], seed: int) -> None:
        self.groups()
        generator = torch.Generator().manual_seed(seed)
        for weight in weights:
            form, rows = self._form(weight), precision.at_least_single(weight.read_rows())
            limits = self._limits(weight, rows)[self._blocks(weight)]
            kernel, free = form.kernel(rows), self._free_entries(weight, form, rows)
            padding = weight.padding_row
            was_used = None if padding is None else rows[padding].any()
            with torch.autocast(rows.device.type, enabled=False):
                is_clipped = clipping.clip_(form, kernel, limits, free, generator)
            if is_clipped:
                rows = form.rows(kernel)
                if was_used is not None:  # a padding row of zeros stands for no token
                    rows[padding] *= was_used
                weight.write_rows(rows.to(weight.tensor.dtype) if weight.center is None else rows)

    def _free_entries(self, weight: Weight, form: LinearMap, rows: Tensor) -> Tensor | None:
        """Pruned entries must stay zero, as must those that fill a kernel up to its stride."""
        if weight.mask is not None:
            return form.kernel(weight.as_rows(gathered(weight.mask)).to(rows))
        is_filled = any(taps % stride for taps, stride in zip(form.taps, form.strides, strict=True))
        return form.kernel(torch.ones_like(rows)) if is_filled else None
