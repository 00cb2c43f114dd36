"""Projection for plain PyTorch and Fabric loops."""

from torch import nn
from torch.optim import Optimizer

from torch_normnets.constraints.hooks import Closure, StepHooks, refuse_flat_shards, unwrapped
from torch_normnets.constraints.projector import Projector, selection_for
from torch_normnets.constraints.selection import Params, Per
from torch_normnets.constraints.sets import ConstraintSet
from torch_normnets.constraints.training import TrainedWeights


def constrain(
    model: nn.Module,
    optimizer: Optimizer,
    onto: ConstraintSet,
    *,
    params: Params = None,
    per: Per = "unit",
    dim: int | None = None,
    tangent: bool = False,
) -> StepHooks:
    """Project the selected weights onto a set after every step of `optimizer`.

    Args:
        model: It is not changed: it gets no hooks, attributes or state-dict keys.
        optimizer: Only weights that it trains are touched, and any that `params` names in full.
        onto: The set.
        params: A glob, a list of globs or a predicate `(name, parameter) -> bool`. By default,
            the weights of linear, convolution, embedding, attention and recurrent layers.
        per: What must lie in the set: each hidden `"unit"`, each `"tensor"`, or the `"global"`
            vector of all selected weights.
        dim: The axis that counts the units. By default it follows from the layer's type.
        tangent: For a `Sphere`, also remove the radial part of the gradient before the step.

    Returns:
        A handle, whose `remove()` ends the constraint.

    Example:
        >>> import torch
        >>> from torch_normnets.constraints import Ball
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=10)
        >>> handle = constrain(model, optimizer, Ball(0.5))
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> model.weight.detach().norm(dim=1)
        tensor([0.5000, 0.5000])
    """
    selection = selection_for("constrain", onto, params, per, dim, tangent)
    refuse_flat_shards("constrain", model, optimizer)
    optimizer = unwrapped(optimizer)
    weights = TrainedWeights(model, selection)
    weights.begin([optimizer])
    weights.refuse_if_idle()
    projector = Projector(weights, onto, tangent)

    def before(optimizer: Optimizer, closure: Closure | None) -> Closure | None:
        if not tangent:
            return closure
        if closure is None:
            projector.remove_radial_gradient(optimizer)
            return None

        def evaluate() -> object:
            loss = closure()
            projector.remove_radial_gradient(optimizer)
            return loss

        return evaluate

    return StepHooks(optimizer, before, projector.after_step)
