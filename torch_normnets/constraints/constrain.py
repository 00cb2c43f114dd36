"""Rules in plain PyTorch and Fabric loops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torch_normnets import arguments
from torch_normnets.constraints.driver import Driver
from torch_normnets.constraints.hooks import refuse_flat_shards, unwrapped
from torch_normnets.constraints.rules.base import Rule
from torch_normnets.constraints.rules.projection import Projector
from torch_normnets.constraints.sets import ConstraintSet
from torch_normnets.constraints.weights.selection import Center, Params, Per, Selection


class Handle:
    """Keeps a limit, a budget or a penalty on the steps of an optimizer, until it is removed.

    `constrain` and a callback's `attach` return one. As a context manager, it removes itself.
    """

    def __init__(
        self,
        rule: Rule,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        steps: int | None = None,
    ) -> None:
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        refuse_flat_shards(rule.owner, model, *optimizers)
        optimizers = list(map(unwrapped, optimizers))
        # Rules on one optimizer share a driver, which orders them and sees where they overlap.
        driver = vars(optimizers[0]).get("_normnets_driver")
        if driver is None or driver.optimizers != optimizers:
            driver = Driver(optimizers)
        self._rule, self._driver = rule, driver
        if steps is not None:
            self._driver.clock.total = arguments.count("steps", steps)
        self.is_attached = True
        try:
            self._driver.add(rule, model)
            self._driver.start(keeps_originals=True)
        except BaseException:
            self.remove()
            raise
        vars(optimizers[0])["_normnets_driver"] = self._driver

    def remove(self) -> None:
        """End it. A budget keeps its multipliers."""
        if self.is_attached:
            self._driver.remove(self._rule)
        self.is_attached = False

    @torch.no_grad()
    def curves(self) -> dict[str, float]:
        """The current value of each curve, without the callback's prefix. Every rank must call it.

        A projection's `violation` is that of the step after the previous call.
        """
        if not self.is_attached:
            raise RuntimeError("This handle was removed. Read its curves before that.")
        curves = {name: value.item() for name, value in self._rule.curves().items()}
        self._rule.measures = True
        return curves

    def state_dict(self) -> dict[str, Any]:
        """What to save beside the model's and the optimizer's state. Every rank must call it."""
        return {"steps": self._driver.clock.done, "rule": self._rule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a saved state."""
        self._driver.clock.done = state["steps"]
        self._rule.load_state_dict(state["rule"])
        self._driver.restart()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def constrain(
    model: nn.Module,
    optimizer: Optimizer,
    onto: ConstraintSet,
    *,
    params: Params = None,
    per: Per = "unit",
    dim: int | None = None,
    tangent: bool | None = None,
    relative: bool = False,
    center: Center = None,
    blocks: int = 1,
) -> Handle:
    """Project the selected weights onto a set, now and after every step of `optimizer`.

    Args:
        model: It is not changed: it gets no hooks, attributes or state-dict keys.
        optimizer: Only weights that it trains are touched, and any that `params` names in full.
        onto: The set.
        params: A glob, a list of globs or a predicate `(name, parameter) -> bool`. By default,
            the weights of linear, convolution, embedding, attention and recurrent layers.
        per: What must lie in the set: each hidden `"unit"`, each `"tensor"`, or the `"global"`
            vector of all selected weights.
        dim: The axis that counts the units. By default it follows from the layer's type.
        tangent: Take out of the gradient what the set would undo, so that any optimizer finds the
            best weights within it. See `Projection`. False is projection alone.
        relative: Scale the set, for each group, by that group's norm now.
        center: `"initial"` places the set around the weights as they are now.
        blocks: Split the units into this many equal blocks, and treat each as its own tensor.

    Returns:
        A `Handle`, whose `remove()` ends the constraint.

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
    selection = Selection("constrain", params, per, dim, relative, center, blocks)
    return Handle(Projector(selection, onto, tangent), model, optimizer)
