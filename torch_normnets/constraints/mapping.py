"""The gradient mapping, which lets any optimizer find the best weights within a set.

Adam rescales each entry's step, so step-then-project comes to rest at the wrong point of the
boundary. The cure is to take out of the gradient g what the set would undo (Nesterov, 2004, 2.2.3):

    probe = w − k g          with k such that the probe is 1% of ‖w‖ away
    g ← (w − project(probe)) / k

This is g itself where the probe is inside, and zero exactly at a constrained optimum. What it takes
out is the Lagrange multiplier times the normal of the set.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from torch_normnets.constraints.optimizers import descents, plain_rate
from torch_normnets.constraints.rules.base import Step
from torch_normnets.constraints.sets import ConstraintSet
from torch_normnets.constraints.weights import precision
from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.points import Points
from torch_normnets.constraints.weights.selection import Per
from torch_normnets.constraints.weights.weight import Weight

Length = Tensor | float

_LEAST_NORM = 1e-12
"""Weights of zero still get a probe, or they could never leave the tip of a cone."""
_DUST = 10
"""Momentum carries an entry away from zero for some steps, so dust is this many steps large."""


def probe_share(dtype: torch.dtype) -> float:
    """The probe's distance over ‖w‖. It must reach well beyond the rounding of the weights."""
    return max(0.01, 5 * torch.finfo(dtype).eps)


def mapped(
    x: Tensor, gradient: Tensor, project: Callable[[Tensor], Tensor], rate: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The mapped gradient, the probe and its projection, for `rate` = 1 / k.

    An entry that the projection leaves alone keeps its gradient bit for bit. So does a point whose
    gradient is not finite, which a scaler must still see.
    """
    probe = x - (gradient / rate).nan_to_num_(0, 0, 0)
    nearest = project(probe)
    is_changed = (nearest != probe) & (rate < torch.inf)
    return (x - nearest).mul_(rate).where(is_changed, gradient), probe, nearest


def probe_rate(norms: Tensor, gradient_norms: Tensor, share: float, step: Step) -> Tensor:
    """1 / k, for a probe that is this share of each norm away.

    SGD would oscillate about a probe that is nearer than its own step, so there k is at least lr.
    """
    rate = gradient_norms / (share * norms.clamp(min=_LEAST_NORM))
    lr = plain_rate(step.optimizer)
    return rate if lr is None else rate / (rate * (lr / step.scale)).clamp(min=1)


def started_inside(new: Tensor, gradient_norms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Whether each point was in its set, from where the mapping cannot double a gradient.

    One that a tightened limit has left outside must keep its gradient, as it is projected anyway.
    """
    return precision.norms(new, 2, dims) <= 2 * gradient_norms


class GradientMapping:
    """Maps the gradients of one rule's weights, and keeps what the rest of that step needs.

    Both `map_` methods return each group's pull: ⟨what was taken out of its gradient, w⟩.
    """

    def __init__(self, per: Per) -> None:
        self.per = per
        self._latest: dict[Weight, Tensor] = {}
        """Gradients of a global group that several optimizers share."""
        self.forget_step()

    def forget_step(self) -> None:
        """The step is over."""
        self._zeros: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        self._searches: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}
        self._terms: dict[tuple[str, int], Tensor] = {}

    def paired(
        self, weights: Sequence[Weight], mine: Sequence[Weight], onto: ConstraintSet, step: Step
    ) -> Iterator[tuple[Points, Points]]:
        """The points that have a gradient, each beside it. Edits of it reach those in `mine`."""
        with self._gradients(weights, mine, step) as gradients:
            found = {
                weight: weight.holding(torch.zeros_like(weight.tensor) if x is None else x)
                for weight, x in zip(weights, gradients, strict=True)
                if x is not None or self.per == "global"
            }
            points = Points.of([*found], onto, self.per)
            yield from zip(points, Points.of([*found.values()], onto, self.per), strict=True)

    def map_points(
        self,
        points: Points,
        gradients: Points,
        project: Callable[[Tensor], Tensor],
        step: Step,
        least_slopes: Tensor | None = None,
    ) -> Tensor:
        """For any set, by its projection. A zero whose gradient is under `least_slopes` is held."""
        x, gradient = (precision.at_least_single(part.read()) for part in (points, gradients))
        dims = (x.ndim - 2, x.ndim - 1) if points.axes == 2 else (x.ndim - 1,)
        share = max(probe_share(weight.tensor.dtype) for weight in points.members)
        gradient_norms = precision.norms(gradient, 2, dims)
        rate = probe_rate(precision.norms(x, 2, dims), gradient_norms, share, step)
        if step.searches:
            # A line search needs one objective. With the first gradient's shift of the probe held
            # fixed, that is the augmented Lagrangian: the loss + ‖probe − nearest‖² / 2k.
            first, rate = self._searches.setdefault(points.key, (gradient.clone(), rate))
            new, probe, nearest = mapped(x, first, project, rate)
            new += gradient - first
            self._terms[points.key] = ((probe - nearest).square() * rate).sum() / 2 / step.weighting
        else:
            new, probe, nearest = mapped(x, gradient, project, rate)
            new = new.where(started_inside(new, gradient_norms, dims), gradient)
        zeros = (nearest == 0) & (probe != 0)
        if least_slopes is not None:
            zeros |= probe.abs() * rate < least_slopes[:, None]
        self._zeros[points.key] = zeros, x.clone()
        pulls = precision.dots(new - gradient, nearest, dims).flatten()
        gradients.write(new)
        return pulls

    def map_lengths(
        self, groups: Groups, mine: Sequence[Weight], low: Length, high: Length, step: Step
    ) -> Tensor:
        """The closed form for low ≤ ‖w‖₂ ≤ high: the same mapping, of the length alone."""

        def project(lengths: Tensor) -> Tensor:
            return lengths.clamp(low, high)  # type: ignore[arg-type]

        with self._gradients(groups.weights, mine, step) as whole:
            offsets, gradients = groups.offsets(), groups.shards(whole)
            dots = groups.dots((gradients, offsets), (offsets, offsets), (gradients, gradients))
            lengths, gradient_norms = dots[1:].sqrt()
            slopes = dots[0] / lengths
            rate = probe_rate(lengths, gradient_norms, max(map(probe_share, groups.dtypes)), step)
            # Rounding leaves a length slightly outside, which is no reason to move.
            taken = mapped(project(lengths), slopes, project, rate)[0] - slopes
            amounts = (taken / lengths).nan_to_num_(0, 0, 0)
            if not amounts.is_cpu or amounts.any():
                groups.add_(gradients, offsets, amounts)
        return amounts * dots[1]

    @property
    def holds_zeros(self) -> bool:
        """Whether the projection that ends this step must ask for `zeros`."""
        return bool(self._zeros)

    def has_mapped(self, points: Points) -> bool:
        return points.key in self._zeros

    def zeros(self, points: Points, x: Tensor) -> Tensor | None:
        """Which entries of the stepped `x` are dust that the optimizer has left in place of a zero.

        They are zero in the probe's projection, and small beside the step's largest change. So
        how fast weights are zeroed follows the learning rate.
        """
        if not self.has_mapped(points) or not x.numel():
            return None
        zeros, before = self._zeros[points.key]
        return zeros & (x.abs() <= _DUST * (x - before).abs().amax(-1, keepdim=True))

    def loss_term(self) -> Tensor | float:
        return sum(self._terms.values(), 0.0)

    def has_acted(self) -> bool:
        """Whether it changed the objective of the last line search."""
        return any(term > 0 for term in self._terms.values())

    @contextmanager
    def _gradients(
        self, weights: Sequence[Weight], mine: Sequence[Weight], step: Step
    ) -> Iterator[list[Tensor | None]]:
        """Those of `descending`, in order.

        A global group has one multiplier, which all its gradients decide. So those of other
        optimizers count as they last were.
        """
        with descending(mine, step) as own:
            others: dict[Weight, Tensor] = {}
            if self.per == "global" and len(mine) < len(weights):
                others = {w: x.clone() for w, x in self._latest.items() if w not in mine}
                self._latest |= {w: x.nan_to_num(0, 0, 0) for w, x in own.items()}
            yield [own.get(weight, others.get(weight)) for weight in weights]


@contextmanager
def descending(weights: Sequence[Weight], step: Step) -> Iterator[dict[Weight, Tensor]]:
    """The dense gradients, as the optimizer will descend along them. Edits are written back."""
    found = {w: x for w in weights if (x := w.tensor.grad) is not None and not x.is_sparse}
    by_id = descents(step.optimizer)
    altered = {w: found[w] for w in found if id(w.tensor) in by_id}

    def as_descended(weight: Weight) -> Tensor:
        sign, decay = by_id[id(weight.tensor)]
        return (weight.tensor * (decay * step.scale)).add_(altered[weight], alpha=sign)

    found |= {weight: as_descended(weight) for weight in altered}
    yield found
    for weight, gradient in altered.items():
        edit = found[weight].sub_(as_descended(weight))
        gradient.add_(edit, alpha=by_id[id(weight.tensor)].sign)
