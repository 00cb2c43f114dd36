"""Puts selected weights back into a set."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from torch_normnets.constraints.groups import Groups
from torch_normnets.constraints.selection import Params, Per, Selection
from torch_normnets.constraints.sets import Ball, ConstraintSet, Sphere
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


class Projector:
    """Projects the weights that an optimizer has just moved."""

    def __init__(self, weights: TrainedWeights, onto: ConstraintSet, tangent: bool) -> None:
        if tangent:
            weights.refuse_sparse("tangent=True")
        self.weights, self.onto, self.per = weights, onto, weights.selection.per
        self._ball = onto if type(onto) is Ball and onto.p == 2 else None
        """Set if projecting is a multiplication, which can be done in place."""
        self._groups: dict[int, Groups] = {}
        self._scopes: dict[int, tuple[list[Weight], list[Weight], list[Weight], list[Weight]]] = {}
        self._settled: set[Weight] = set()
        for weight in weights.selected:
            if weight.mask is not None:
                self.refuse_pruning(weight.name)
            if (
                onto.axes == 2
                and not nn.parameter.is_lazy(weight.tensor)
                and weight.tensor.ndim < 2
            ):
                raise ValueError(f"{onto} needs matrices, but {weight.name} is not one.")

    def refuse_pruning(self, what: str) -> None:
        if not self.onto.keeps_zeros:
            raise ValueError(
                f"{what} is pruned, and the nearest point of {self.onto} would undo the pruning. "
                "Leave it out with params=, or use a set that keeps zeros, such as Ball or Sphere."
            )

    def moved_by(self, optimizer: Optimizer) -> tuple[list[Weight], list[Weight]]:
        """The weights to project after its step: the dense ones, and the sparse embeddings."""
        mine, cached = self.weights.of(optimizer), self._scopes.get(id(optimizer))
        if not (cached and cached[0] is mine and cached[1] is self.weights.trained):
            others = set(self.weights.trained) - set(mine) if self.per != "global" else set()
            scope = [weight for weight in self.weights.scope() if weight not in others]
            by_row = self.per == "unit" and self.onto.axes < 2 and _moves_only_seen_rows(optimizer)
            sparse = [w for w in scope if by_row and w.is_sparse and w.axis == 0]
            cached = (mine, self.weights.trained, [w for w in scope if w not in sparse], sparse)
            self._scopes[id(optimizer)] = cached
        return cached[2], cached[3]

    @torch.no_grad()
    def after_step(self, optimizer: Optimizer) -> None:
        dense, sparse = self.moved_by(optimizer)
        if dense and self._ball:
            groups = self._groups.get(id(optimizer))
            if groups is None or not groups.is_current(dense):
                groups = self._groups[id(optimizer)] = Groups(dense, self.per)
            _shrink_into(self._ball, groups)
        else:
            self.project(dense)
        for weight in sparse:
            self._project_touched_rows(weight)

    @torch.no_grad()
    def project(self, weights: Sequence[Weight]) -> None:
        if weights and self._ball:
            _shrink_into(self._ball, Groups(weights, self.per))
            return
        for members, points in self._points(weights):
            with torch.autocast("cpu" if points.is_meta else points.device.type, enabled=False):
                self._write(members, [weight.tensor for weight in members], self._nearest(points))

    @torch.no_grad()
    def corrections(self, tensors: dict[Weight, Tensor]) -> dict[Weight, Tensor]:
        """Projected copies of stand-ins for the weights, where they differ beyond rounding."""
        found = {}
        batches = [list(tensors)] if self.per == "global" else [[weight] for weight in tensors]
        for batch in batches:
            copies = [replace(weight, tensor=tensors[weight].detach().clone()) for weight in batch]
            self.project(copies)
            for weight, copy in zip(batch, copies, strict=True):
                change = weight.unit_norms(copy.tensor - tensors[weight], 2)
                if (change > 2e-6 * weight.unit_norms(copy.tensor, 2)).any():
                    found[weight] = copy.tensor
        return found

    @torch.no_grad()
    def violations(self, weights: Sequence[Weight]) -> dict[str, Tensor]:
        """How far each group is from the set, under its weight's name."""
        if weights and self._ball:
            groups = Groups(weights, self.per)
            return groups.by_name((groups.norms(2) - self._ball.radius).relu())
        return {
            "" if self.per == "global" else members[0].name: self.onto.violation(points).flatten()
            for members, points in self._points(weights)
        }

    @torch.no_grad()
    def remove_radial_gradient(self, optimizer: Optimizer) -> None:
        weights = self.weights.trained if self.per == "global" else self.weights.of(optimizer)
        for members, points in self._points(weights):
            grads = [weight.tensor.grad for weight in members]
            if all(grad is None for grad in grads):
                continue
            known = [
                torch.zeros_like(weight.tensor) if grad is None else grad
                for weight, grad in zip(members, grads, strict=True)
            ]
            slopes = self._joined(members, known).to(
                torch.promote_types(points.dtype, torch.float32)
            )
            squares = (points * points).sum(-1, keepdim=True, dtype=slopes.dtype)
            along = (slopes * points).sum(-1, keepdim=True) / squares.clamp(min=1e-30)
            self._write(members, known, slopes.addcmul(points, along, value=-1), gradient=True)

    def _nearest(self, points: Tensor) -> Tensor:
        nearest = self.onto.project(points)
        if nearest.shape != points.shape:
            raise ValueError(f"{self.onto}.project turned {points.shape} into {nearest.shape}.")
        return nearest

    def _project_touched_rows(self, weight: Weight) -> None:
        grad = weight.tensor.grad
        if weight not in self._settled or (grad is not None and not grad.is_sparse):
            self._settled.add(weight)
            self.project([weight])
        elif grad is not None:
            rows = grad._indices()[0]
            weight.tensor[rows] = self._nearest(weight.tensor[rows])

    def _points(self, weights: Sequence[Weight]) -> Iterator[tuple[Sequence[Weight], Tensor]]:
        """The weights as the set sees them: rows, a matrix, or one long vector."""
        together = self.per == "global" and self.onto.axes > 0
        for members in [weights] if together and weights else [[weight] for weight in weights]:
            for weight in members:
                if weight.mask is not None:
                    self.refuse_pruning(weight.name)
            yield members, self._joined(members, [weight.masked() for weight in members])

    def _joined(self, members: Sequence[Weight], tensors: Sequence[Tensor]) -> Tensor:
        rows = [weight.as_rows(x) for weight, x in zip(members, tensors, strict=True)]
        if self.per == "unit" or self.onto.axes == 2:
            return rows[0]
        flat = [part.reshape(1, -1) for part in rows]
        return flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)

    def _write(
        self,
        members: Sequence[Weight],
        tensors: Sequence[Tensor],
        points: Tensor,
        gradient: bool = False,
    ) -> None:
        parts = points.split([x.numel() for x in tensors], dim=1) if len(tensors) > 1 else [points]
        for weight, x, part in zip(members, tensors, parts, strict=True):
            padding = None if gradient else getattr(weight.layer, "padding_idx", None)
            if padding is not None and weight.axis == 0 and self.onto.axes < 2:
                # A padding row of zeros stands for no token, and is not a unit.
                part = part.reshape(x.shape).clone()
                part[padding] *= weight.as_rows(x)[padding].any()
            weight.write_rows(x, part)


def _shrink_into(ball: Ball, groups: Groups) -> None:
    groups.rescale_(lambda lengths: ball.factors(lengths, groups.margin))


def _moves_only_seen_rows(optimizer: Optimizer) -> bool:
    coasts = any(g.get("momentum") or g.get("weight_decay") for g in optimizer.param_groups)
    return type(optimizer) in (SparseAdam, Adagrad, SGD) and not coasts
