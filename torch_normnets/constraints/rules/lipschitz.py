"""A limit on how far each layer can stretch its input."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torch_normnets.constraints.gains import clipping
from torch_normnets.constraints.gains.headroom import Headroom
from torch_normnets.constraints.gains.maps import LinearMap, linear_map
from torch_normnets.constraints.mapping import (
    descending,
    mapped,
    probe_rate,
    probe_share,
    started_inside,
)
from torch_normnets.constraints.rules.base import Clock, Step, WeightRule, summary
from torch_normnets.constraints.weights import precision
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.sharding import gathered, is_sharded
from torch_normnets.constraints.weights.weight import Weight

_TOLERANCE = 1.004
"""By how much two estimates of one gain may differ."""

_NEAR = 0.9
"""Below this share of its limit, a layer trains as if it had none."""
_PROBE = 0.03
"""Longer than for a set, since it must reach beyond what one round of clipping leaves."""
_MOST_REWRITES = 20


class GainLimit(WeightRule):
    order = 3
    holds_limit = True
    p = math.inf  # the gain of several maps side by side is the largest of theirs

    def __init__(self, selection: Selection, max_value: float) -> None:
        super().__init__(selection)
        self.max_value = max_value
        self._clock = Clock()
        self._forms: dict[Weight, LinearMap] = {}
        self._headroom: dict[Weight, Headroom] = {}
        self._is_near: dict[Weight, bool] = {}
        """Whether it was clipped or near its limit after its last step."""

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        super().begin(model, optimizers, clock)
        self._clock = clock
        for weight in self.weights.selected:
            if not is_lazy(weight.tensor) and (weight.named or weight.tensor.requires_grad):
                self._form(weight)

    def end(self) -> None:
        super().end()
        self._forms, self._headroom, self._is_near = {}, {}, {}

    def edit_gradients(self, step: Step) -> None:
        super().edit_gradients(step)
        if step.searches:  # clipping is too rough a projection to give a line search its objective
            return
        mine = self.weights.of(step.optimizer)
        for weight in mine:
            if weight not in self._is_near:
                self._is_near[weight] = bool((self._ratios(weight, self._clock.done) > _NEAR).any())
        with descending([weight for weight in mine if self._is_near[weight]], step) as gradients:
            for weight, gradient in gradients.items():
                with precision.without_autocast(gradient):
                    self._map(weight, weight.holding(gradient), step)

    def after_step(self, step: Step) -> None:
        # With one start for all steps, weights could grow where that start is blind.
        self._clip(self.weights.moved_by(step.optimizer), seed=self._clock.done + 1)

    def enforce(self) -> None:
        self._clip(self.weights.scope, seed=0)

    def holds(self) -> bool:
        self.groups()
        return not any((self._ratios(weight) > _TOLERANCE).any() for weight in self.weights.scope)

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

    def _gains(self, weight: Weight, seed: int = 0) -> Tensor:
        """The gain of each piece of the weight."""
        form, rows = self._form(weight), precision.at_least_single(weight.read_rows())
        with precision.without_autocast(rows):
            gains = clipping.gains(form, form.kernel(rows), _generator(seed))
        blocks = self._owners(weight).to(gains.device)
        return gains.new_zeros(weight.pieces).scatter_reduce_(0, blocks, gains, "amax")

    def _ratios(self, weight: Weight, seed: int = 0) -> Tensor:
        """The gain of each piece of the weight, over its limit."""
        gains = self._gains(weight, seed)
        return gains / self._limits(weight, gains)

    def _limits(self, weight: Weight, like: Tensor) -> Tensor:
        """The limit of each piece of the weight."""
        first = like.new_ones(weight.pieces) if weight.first_norms is None else weight.first_norms
        return self.max_value * first.to(like)

    def _owners(self, weight: Weight) -> Tensor:
        """For each piece of its map, the piece of the weight that it is in: groups share one."""
        stride = weight.units // self._form(weight).pieces
        return weight.piece_of(torch.arange(0, weight.units, stride, device="cpu"))

    def _map(self, weight: Weight, gradient: Weight, step: Step) -> None:
        """The gradient mapping, with one round of clipping for its projection."""
        form, generator = self._form(weight), _generator(self._clock.done)
        rows, slopes = (precision.at_least_single(x.read_rows()) for x in (weight, gradient))
        limits = self._limits(weight, rows)[self._owners(weight)]
        free = self._free_entries(weight, form, rows)

        def project(probe: Tensor) -> Tensor:
            kernel = clipping.roughly_within(form, form.kernel(probe), limits, free, generator)
            return _with_padding(weight, probe, form.rows(kernel))

        norm, gradient_norm = (precision.norms(x, 2, (0, 1)) for x in (rows, slopes))
        rate = probe_rate(norm, gradient_norm, max(_PROBE, probe_share(weight.tensor.dtype)), step)
        new = mapped(rows, slopes, project, rate)[0]
        if started_inside(new, gradient_norm, (0, 1)):
            gradient.write_rows(new)

    def _clip(self, weights: Sequence[Weight], seed: int) -> None:
        self.groups()
        for weight in weights:
            with precision.without_autocast(weight.tensor):
                is_changed = self._clip_one(weight, seed)
            if is_changed and (weight.center is not None or precision.is_half(weight.tensor)):
                self._undo_rounding(weight, seed)

    def _clip_one(self, weight: Weight, seed: int) -> bool:
        """Bring it within its limits, and say whether it was not."""
        form, rows = self._form(weight), precision.at_least_single(weight.read_rows())
        limits, headroom = self._limits(weight, rows)[self._owners(weight)], self._headroom
        near = _NEAR * limits.min().item()
        if weight in headroom and headroom[weight].is_below(near, rows, _generator(seed)):
            return False
        headroom.pop(weight, None)
        old, free = form.kernel(rows), self._free_entries(weight, form, rows)
        new, ratios = clipping.within(form, old, limits, free, _generator(seed))
        self._is_near[weight] = new is not old or bool((ratios > _NEAR).any())
        if not (self._is_near[weight] or is_sharded(weight.tensor)):  # a rank has no room for all
            headroom[weight] = Headroom(form, rows, (ratios * limits).max().item())
        if new is old:
            return False
        rows = _with_padding(weight, rows, form.rows(new))
        weight.write_rows(rows.to(weight.tensor.dtype) if weight.center is None else rows)
        return True

    def _undo_rounding(self, weight: Weight, seed: int) -> None:
        """Rounding errors have a gain too, which beside a center can be the larger part."""
        for _ in range(_MOST_REWRITES):
            ratios = self._ratios(weight, seed)
            if not (is_over := ratios > _TOLERANCE).any():
                return
            blocks = precision.at_least_single(weight.read_rows()).reshape(weight.pieces, -1)
            weight.write_rows(blocks * (clipping.AIM / ratios).where(is_over, 1)[:, None])

    def _free_entries(self, weight: Weight, form: LinearMap, rows: Tensor) -> Tensor | None:
        """Pruned entries must stay zero, as must those that fill a kernel up to its stride."""
        if weight.mask is not None:
            return form.kernel(weight.as_rows(gathered(weight.mask)).to(rows))
        is_filled = any(taps % stride for taps, stride in zip(form.taps, form.strides, strict=True))
        return form.kernel(torch.ones_like(rows)) if is_filled else None


def _generator(seed: int) -> torch.Generator:
    """Each use gets its own, so that skipping one changes no other."""
    return torch.Generator().manual_seed(seed)


def _with_padding(weight: Weight, old: Tensor, new: Tensor) -> Tensor:
    """A padding row of zeros stands for no token, and stays so."""
    if weight.padding_row is not None:
        new[weight.padding_row] *= old[weight.padding_row].any()
    return new
