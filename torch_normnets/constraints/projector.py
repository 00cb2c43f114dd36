"""Puts selected weights back into a set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from torch_normnets.constraints.groups import Groups
from torch_normnets.constraints.points import Points
from torch_normnets.constraints.selection import Params, Per, Selection, bound_together
from torch_normnets.constraints.sets import Ball, ConstraintSet, Sphere
from torch_normnets.constraints.tangent import remove_radial_gradient
from torch_normnets.constraints.training import TrainedWeights
from torch_normnets.constraints.weights import Weight


def selection_for(
    owner: str, onto: ConstraintSet, params: Params, per: Per, dim: int | None, tangent: bool
) -> Selection:
    """Check that the arguments of a projection fit together."""
    if not isinstance(onto, ConstraintSet):
        raise TypeError(
            f"{owner} needs a set such as Ball(3.0), or your own subclass of ConstraintSet, "
            f"but got {onto!r}."
        )
    if tangent and not isinstance(onto, Sphere):
        raise ValueError(
            f"tangent=True stops the gradient from changing lengths, which suits a Sphere but "
            f"would keep weights from moving freely in {onto}. Leave it out."
        )
    if onto.axes == 2 and per == "global":
        raise ValueError(f'{onto} is a set of matrices, so it cannot be per="global".')
    return Selection(owner, params, per, dim, needs_units=onto.axes == 1)


@dataclass
class _Scope:
    """What one optimizer's step calls for, while `mine` and `trained` stay the same lists."""

    mine: list[Weight]
    trained: list[Weight]
    dense: list[Weight]
    sparse: list[Weight]
    """Embeddings of which only the rows in the gradient have moved."""
    groups: Groups | None = None


class Projector:
    """Projects the weights that an optimizer has just moved."""

    def __init__(self, weights: TrainedWeights, onto: ConstraintSet, tangent: bool) -> None:
        if tangent:
            weights.refuse_sparse("tangent=True")
        self.weights, self.onto, self.per = weights, onto, weights.selection.per
        self._ball = onto if type(onto) is Ball and onto.p == 2 else None
        """Set if projecting is a multiplication, which can be done in place."""
        self._scopes: dict[int, _Scope] = {}
        self._settled: set[Weight] = set()
        for weight in weights.selected:
            if weight.mask is not None:
                self.refuse_pruning(weight.name)
            if onto.axes == 2 and not is_lazy(weight.tensor) and weight.tensor.ndim < 2:
                raise ValueError(f"{onto} needs matrices, but {weight.name} is not one.")

    def refuse_pruning(self, what: str) -> None:
        if not self.onto.keeps_zeros:
            raise ValueError(
                f"{what} is pruned, and the nearest point of {self.onto} would undo the pruning. "
                "Leave it out with params=, or use a set that keeps zeros, such as Ball or Sphere."
            )

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        scope = self._scope(optimizer)
        self._project(scope.dense)
        for weight in scope.sparse:
            self._project_touched_rows(weight)

    @torch.no_grad()
    def corrections(self, tensors: dict[Weight, Tensor]) -> dict[Weight, Tensor]:
        """Projected copies of stand-ins for the weights, where they differ beyond rounding."""
        found = {}
        for batch in bound_together(list(tensors), self.per):
            copies = [replace(weight, tensor=tensors[weight].detach().clone()) for weight in batch]
            self._project(copies)
            for weight, copy in zip(batch, copies, strict=True):
                change = weight.unit_norms(copy.tensor - tensors[weight], 2)
                if (change > 2e-6 * weight.unit_norms(copy.tensor, 2)).any():
                    found[weight] = copy.tensor
        return found

    @torch.no_grad()
    def violations(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """How far each group that `after_step` covers is from the set, under its weight's name."""
        scope = self._scope(optimizer)
        weights = scope.dense + scope.sparse if scope.sparse else scope.dense
        if weights and self._ball:
            groups = self._grouped(weights)
            return groups.by_name((groups.norms(2) - self._ball.radius).relu())
        found = {}
        for points in Points.of(weights, self.onto, self.per):
            name = "" if self.per == "global" else points.members[0].name
            found[name] = self.onto.violation(points.read()).flatten()
        return found

    def remove_radial_gradient(self, optimizer: Optimizer) -> None:
        weights = self.weights.trained if self.per == "global" else self.weights.of(optimizer)
        remove_radial_gradient(weights, self.per)

    def _scope(self, optimizer: Optimizer) -> _Scope:
        mine, scope = self.weights.of(optimizer), self._scopes.get(id(optimizer))
        if not (scope and scope.mine is mine and scope.trained is self.weights.trained):
            others = set(self.weights.trained) - set(mine) if self.per != "global" else set()
            moved = [weight for weight in self.weights.scope() if weight not in others]
            by_row = self.per == "unit" and self.onto.axes < 2 and _moves_only_seen_rows(optimizer)
            sparse = [w for w in moved if by_row and w.is_sparse and w.axis == 0]
            dense = [weight for weight in moved if weight not in sparse]
            scope = self._scopes[id(optimizer)] = _Scope(mine, self.weights.trained, dense, sparse)
        return scope

    def _grouped(self, weights: Sequence[Weight]) -> Groups:
        """Those of a scope are kept, since making them costs more than using them."""
        for scope in self._scopes.values():
            if weights is scope.dense:
                if not (scope.groups and scope.groups.is_current(weights)):
                    scope.groups = Groups(weights, self.per)
                return scope.groups
        return Groups(weights, self.per)

    def _project(self, weights: Sequence[Weight]) -> None:
        if weights and (ball := self._ball):
            groups = self._grouped(weights)
            groups.rescale_(lambda lengths: ball.factors(lengths, groups.margin))
            return
        for weight in weights:
            if weight.mask is not None:
                self.refuse_pruning(weight.name)
        for whole in Points.of(weights, self.onto, self.per):
            for points in whole.chunks():
                x = points.read()
                with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
                    points.write(self._nearest(x))

    def _nearest(self, points: Tensor) -> Tensor:
        nearest = self.onto.project(points)
        if nearest.shape != points.shape:
            raise ValueError(f"{self.onto}.project turned {points.shape} into {nearest.shape}.")
        return nearest

    def _project_touched_rows(self, weight: Weight) -> None:
        grad = weight.tensor.grad
        if weight not in self._settled or (grad is not None and not grad.is_sparse):
            self._settled.add(weight)
            self._project([weight])
        elif grad is not None:
            rows = grad._indices()[0]
            weight.tensor[rows] = self._nearest(weight.tensor[rows])


def _moves_only_seen_rows(optimizer: Optimizer) -> bool:
    coasts = any(g.get("momentum") or g.get("weight_decay") for g in optimizer.param_groups)
    return type(optimizer) in (SparseAdam, Adagrad, SGD) and not coasts
