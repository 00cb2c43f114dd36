"""Puts selected weights back into a set."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from torch_normnets.constraints.mapping import GradientMapping, Length
from torch_normnets.constraints.optimizers import scales_each_entry
from torch_normnets.constraints.rules.base import Clock, Step, WeightRule, shares, summary
from torch_normnets.constraints.sets import Ball, Box, ConstraintSet, NonNegative, Shell, Sphere
from torch_normnets.constraints.sets.spectral import SpectralBall
from torch_normnets.constraints.weights import precision
from torch_normnets.constraints.weights.anchor import scales
from torch_normnets.constraints.weights.groups import Groups
from torch_normnets.constraints.weights.points import Points
from torch_normnets.constraints.weights.selection import Selection
from torch_normnets.constraints.weights.weight import Weight


class Projector(WeightRule):
    order = 2
    holds_limit = True

    def __init__(self, selection: Selection, onto: ConstraintSet, tangent: bool | None) -> None:
        axes = getattr(onto, "axes", 1)
        super().__init__(
            replace(selection, needs_units=axes == 1 or (not axes and selection.relative))
        )
        if not (tangent is None or isinstance(tangent, bool)):
            raise TypeError(f"tangent must be True, False or None, but got {tangent!r}.")
        self.tangent, self.needs_steps = tangent, tangent is True
        self._mapping = GradientMapping(selection.per)
        self._violations: dict[str, Tensor] = {}
        self._versions: dict[Weight, int] = {}
        """Of sparse embeddings, when all their rows were last known to be in the set."""
        self.assign(onto)

    def assign(self, onto: ConstraintSet) -> None:
        owner = self.selection.owner
        if not isinstance(onto, ConstraintSet):
            raise TypeError(
                f"{owner} needs a set such as Ball(3.0), or your own subclass of ConstraintSet, "
                f"but got {onto!r}."
            )
        if self.tangent and onto.is_convex_or_smooth is False:
            raise ValueError(
                f"{onto} is neither convex nor smooth, so tangent=True would keep the weights on "
                "the piece of it where they start. Leave it out."
            )
        if onto.axes == 2 and self.selection.per == "global":
            raise ValueError(f'{onto} is a set of matrices, so it cannot be per="global".')
        if self.selection.relative:
            self._check_relative(onto)
        if "weights" in vars(self):
            self._check_weights(onto)
        self.onto, self._versions, self.p = onto, {}, onto.relative_norm or 2
        # Subclasses may project otherwise, so only these very classes are done in place.
        p = onto.p if type(onto) is Ball else None
        self._radial = onto if p == 2 or type(onto) in (Shell, Sphere) else None
        self._box = onto if type(onto) in (Box, NonNegative) else None
        if isinstance(onto, Ball) and p == math.inf:
            self._box = Box(-onto.radius, onto.radius)
        self._shrinks = bool(p or (self._box and self._box.keeps_zeros))
        self.only_shrinks = self._shrinks and not self.selection.center
        self._is_box = self._box is not None
        if self.selection.is_anchored or onto.shape:
            self._box = None  # each entry has bounds of its own

    def begin(self, model: nn.Module, optimizers: Sequence[Optimizer], clock: Clock) -> None:
        super().begin(model, optimizers, clock)
        if self.tangent:
            self.weights.refuse_sparse("tangent=True")
        self._check_weights(self.onto)

    def end(self) -> None:
        super().end()
        self._violations, self._versions, self.measures = {}, {}, False
        self._mapping = GradientMapping(self.selection.per)

    def edit_gradients(self, step: Step) -> None:
        super().edit_gradients(step)
        self._versions = {w: v for w, v in self._versions.items() if v == w.tensor._version}
        mine = self.weights.of(step.optimizer) if self._maps_gradients(step.optimizer) else []
        if not mine:
            return
        is_global = self.selection.per == "global"
        weights = self.weights.scope if is_global else [w for w in mine if not w.is_sparse]
        if weights and isinstance(self._radial, (Ball, Shell)) and not step.searches:
            groups = self.weights.groups(weights)
            low, high = _lengths(groups, self._radial)
            self._mapping.map_lengths(groups, mine, low, high, step)
            return
        has_closed_form = self.onto.has_tangent and not step.searches
        for points, gradients in self._mapping.paired(weights, mine, self.onto, step):
            if has_closed_form:
                gradients.write(points.tangent(self.onto, gradients.read(), self._scales(points)))
            else:
                project = partial(points.nearest, self.onto, scales=self._scales(points))
                self._mapping.map_points(points, gradients, project, step)

    def loss_term(self) -> Tensor | float:
        return self._mapping.loss_term()

    def is_adapting(self) -> bool:
        return self._mapping.has_acted()

    def forget_step(self) -> None:
        self._mapping.forget_step()

    def after_step(self, step: Step) -> None:
        moved = self.weights.moved_by(step.optimizer)
        if self.measures:
            self._violations |= dict(self._distances(moved))
            self.measures = len(moved) < len(self.weights.scope) > len(self._violations)
        if (
            self._versions
            and self.selection.per == "unit"
            and _moves_only_seen_rows(step.optimizer)
        ):
            by_row = [w for w in moved if w in self._versions and _has_sparse_gradient(w)]
            moved = [weight for weight in moved if weight not in by_row]
            for weight in by_row:
                rows = weight.tensor.grad._indices()[0]  # type: ignore[union-attr]
                points = Points([weight.part(rows)], self.onto.axes, "unit")
                points.write(points.nearest(self.onto, points.read(), self._scales(points)))
                weight.tensor[rows] = points.members[0].tensor
                self._versions[weight] = weight.tensor._version
        self._project(moved)

    def enforce(self) -> None:
        self._project(self.weights.scope)

    def holds(self) -> bool:
        if (groups := self.groups()) is None:
            return True
        # Half precision can hold a point inside a solid set, but none on a thin one.
        is_solid = isinstance(self.onto, (Ball, Box, SpectralBall))
        rounding = max(2e-6 * self.onto.axes**2, 0 if is_solid else 2 * groups.margin)
        by_tensor = self.onto.axes != 1 or self.selection.per != "unit"
        norms, centers = groups.norms(2), groups.center_norms(2)
        sizes = groups.by_name(norms if centers is None else norms + centers)
        excesses = [
            (distance - rounding * (sizes[name].norm() if by_tensor else sizes[name])).max()
            for name, distance in self._distances(self.weights.scope)
            if distance.numel()
        ]
        return not any(excess > 0 for excess in excesses)

    def curves(self) -> dict[str, Tensor]:
        violations, self._violations = self._violations, {}
        if (groups := self.groups()) is None:
            return {}
        onto, slack = self.onto, max(1e-5, 2 * groups.margin)
        norms = groups.norms(onto.p if isinstance(onto, Ball) else 2)
        at_limit = {name: violation > 0 for name, violation in violations.items()}
        if isinstance(onto, (Ball, Shell)):
            curves, norms = self.norm_curves(groups, norms), groups.relative(norms, self.p)
            slack = slack if groups.center_norms(self.p) is None else 100 * min(slack, 1e-3)
        else:
            curves = summary("norm", groups.by_name(norms))
        if isinstance(onto, Ball):
            at_limit = groups.by_name(norms >= onto.radius * (1 - slack))
        elif isinstance(onto, Shell):
            is_within = (norms > onto.min_radius * (1 + slack)) & (
                norms < onto.max_radius * (1 - slack)
            )
            at_limit = groups.by_name(~is_within)
        return {
            **curves,
            **shares("at_limit", at_limit),
            **summary("violation", {name: x.max() for name, x in violations.items()}),
        }

    def first_norms(self, weights: Sequence[Weight]) -> dict[str, Tensor]:
        if self.onto.axes < 2:
            return super().first_norms(weights)
        matrices = (precision.at_least_single(Points([w], 2, "tensor").read()) for w in weights)
        norms = (torch.linalg.matrix_norm(x, self.p).flatten() for x in matrices)
        return dict(zip((weight.name for weight in weights), norms, strict=True))

    def refuse_pruning(self, name: str, onto: ConstraintSet) -> None:
        if not onto.keeps_zeros:
            raise ValueError(
                f"{name} is pruned, and the nearest point of {onto} would undo the pruning. "
                "Leave it out with params=, or use a set that keeps zeros, such as Ball or Sphere."
            )

    def _maps_gradients(self, optimizer: Optimizer) -> bool:
        if self.tangent is not None:
            return self.tangent
        is_needless = self._is_box and scales_each_entry(optimizer)
        return bool(self.onto.is_convex_or_smooth) and not is_needless

    def _check_weights(self, onto: ConstraintSet) -> None:
        for weight in self.weights.selected:
            if not is_lazy(weight.tensor) and not onto.fits(weight.tensor.shape):
                raise ValueError(
                    f"Bounds of shape {list(onto.shape)} do not broadcast to {weight.name}, which "
                    f"is {list(weight.tensor.shape)}. Select their weight with params=."
                )
            if weight.mask is not None:
                self.refuse_pruning(weight.name, onto)
            if onto.axes == 2 and not is_lazy(weight.tensor) and weight.tensor.ndim < 2:
                raise ValueError(f"{onto} needs matrices, but {weight.name} is not one.")
            if onto.is_square and not is_lazy(weight.tensor):
                rows = weight.units // weight.pieces
                if rows != (columns := weight.tensor.numel() // weight.units):
                    raise ValueError(
                        f"{onto} needs square matrices, but those of {weight.name} are {rows} by "
                        f"{columns}. Leave it out with params=, or split it with blocks=."
                    )

    def _check_relative(self, onto: ConstraintSet) -> None:
        if onto.relative_norm is None:
            raise ValueError(
                f"{onto} is the same at every scale, so relative=True would do nothing. Drop it."
            )
        before = vars(self).get("onto", onto)
        if (before.relative_norm, before.axes == 2) != (onto.relative_norm, onto.axes == 2):
            raise ValueError(
                f"{self.owner} is relative to the first norms that {before} measures, and {onto} "
                "measures another norm. Assign a set of the same kind, or use another callback."
            )

    def _project(self, weights: Sequence[Weight]) -> None:
        if self.selection.is_anchored:
            self.groups()  # tells each weight where it started
        in_place, others = ([], weights) if self._mapping.holds_zeros else self._split(weights)
        if in_place and isinstance(self._box, Box):
            _clamp_(self.weights.groups(in_place).tensors(), self._box)
        elif in_place and isinstance(self._radial, (Ball, Shell)):
            _rescale_(self.weights.groups(in_place), self._radial)
        for points in Points.of(others, self.onto, self.selection.per):
            x = points.read()
            zeros = self._mapping.zeros(points, x)
            points.write(points.nearest(self.onto, x, self._scales(points), zeros))
        if self.onto.axes < 2 and not self.onto.shape:
            self._versions |= {w: w.tensor._version for w in self.weights.sparse if w in weights}

    def _split(self, weights: Sequence[Weight]) -> tuple[Sequence[Weight], Sequence[Weight]]:
        """Those that can be projected in place, and those that need their zeros looked after."""
        if self._shrinks and (self._radial or self._box):
            return weights, []
        pruned = [weight for weight in weights if weight.mask is not None]
        if pruned:
            self.refuse_pruning(pruned[0].name, self.onto)
        special = [w for w in weights if w.padding_row is not None or w in pruned]
        if not (self._radial or self._box) or (special and self.selection.per == "global"):
            return [], weights
        return [weight for weight in weights if weight not in special], special

    def _distances(self, weights: Sequence[Weight]) -> Iterator[tuple[str, Tensor]]:
        """From the set, of each point, under its weight's name."""
        in_place, others = self._split(weights) if self._radial else ([], weights)
        if in_place and isinstance(onto := self._radial, (Ball, Shell)):
            groups = self.weights.groups(in_place)
            norms = groups.norms(2)
            bounds = (
                (0, onto.radius) if isinstance(onto, Ball) else (onto.min_radius, onto.max_radius)
            )
            first = groups.scales(2)
            inside = (
                norms.clamp(*bounds) if first is None else (norms / first).clamp(*bounds) * first
            )
            yield from groups.by_name((norms - inside).abs()).items()
        found: dict[str, list[Tensor]] = {}
        for points in Points.of(others, self.onto, self.selection.per):
            old = points.read()
            old = old.to(precision.measuring_dtype(old))
            change = points.nearest(self.onto, old, self._scales(points)) - old
            distances = change.flatten(-max(1, self.onto.axes)).norm(dim=-1)
            found.setdefault(points.name, []).append(distances.flatten())
        yield from ((name, torch.cat(parts)) for name, parts in found.items())

    def _scales(self, points: Points) -> Tensor | None:
        return scales(points.members, self.selection.per, self.p)


def _lengths(groups: Groups, onto: Ball | Shell) -> tuple[Length, Length]:
    """The least and the greatest length that a projection gives each group."""
    low, high = onto.aims(groups.margin)
    first = groups.scales(2)
    return (low, high) if first is None else (low * first, high * first)


def _clamp_(tensors: list[Tensor], box: Box) -> None:
    for dtype in {x.dtype for x in tensors}:
        alike = [x for x in tensors if x.dtype == dtype]
        low, high = box.bounds(alike[0])
        if alike[0].is_cpu:  # one pass instead of two
            for x in alike:
                x.clamp_(low, high)
        else:
            torch._foreach_clamp_min_(alike, low)
            torch._foreach_clamp_max_(alike, high)


def _rescale_(groups: Groups, onto: Ball | Shell) -> None:
    tensors = groups.tensors()
    # `renorm_` scales a tensor while it is still in the cache. It adds 1e-7 to each length.
    is_exact = isinstance(onto, Ball) and onto.radius > 0.05 and groups.dtype == torch.float32
    if isinstance(onto, Ball) and is_exact and groups.are_plain_rows():
        for x in tensors:
            x.renorm_(2, 0, onto.radius)
        return
    lengths = groups.relative(groups.norms(2), 2)
    groups.scale_(onto.factors(lengths, groups.margin))
    if isinstance(onto, Shell):
        filling = onto.filling(lengths, groups.margin) * groups.entries.rsqrt()
        filling = groups.relative(filling, 2, power=-1)
        if not filling.is_cpu or filling.any():
            torch._foreach_add_(tensors, groups.spread(filling))


def _has_sparse_gradient(weight: Weight) -> bool:
    return weight.mask is None and weight.tensor.grad is not None and weight.tensor.grad.is_sparse


def _moves_only_seen_rows(optimizer: Optimizer) -> bool:
    coasts = any(g.get("momentum") or g.get("weight_decay") for g in optimizer.param_groups)
    return type(optimizer) in (SparseAdam, Adagrad, SGD) and not coasts
