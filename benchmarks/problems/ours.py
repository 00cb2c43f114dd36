"""The default `LagrangeConstraint` as a method, and the same with one mechanism taken out."""

import math
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.digits import silent_trainer
from benchmarks.problems.problem import Problem
from benchmarks.problems.scoring import Method
from torch_normnets import LagrangeConstraint
from torch_normnets.callbacks import DualAscent
from torch_normnets.constraints import lagrange
from torch_normnets.constraints.multipliers import automatic


def _constraint(problem: Problem) -> LagrangeConstraint:
    return LagrangeConstraint(**{problem.kind: problem.limit_at(0)})


def _loss(problem: Problem, constraint: LagrangeConstraint, t: int) -> Tensor:
    if problem.schedule:
        setattr(constraint, problem.kind, problem.limit_at(t))
    loss, quantity, measured = problem.batch(t)
    return loss + constraint(quantity, measured=measured)


class _Task(LightningModule):
    def __init__(self, problem: Problem, after: Callable[[int], None]) -> None:
        super().__init__()
        self.problem, self.after, self.constraint = problem, after, _constraint(problem)
        groups = problem.optimizer.param_groups
        self.weights = nn.ParameterList(p for group in groups for p in group["params"])

    def training_step(self, t: int, batch_idx: int) -> Tensor:
        return _loss(self.problem, self.constraint, t)

    def on_train_batch_end(self, outputs: object, t: int, batch_idx: int) -> None:
        self.after(t)

    def configure_optimizers(self) -> Optimizer:
        return self.problem.optimizer


def in_trainer(problem: Problem, after: Callable[[int], None]) -> None:
    silent_trainer(DualAscent()).fit(_Task(problem, after), range(problem.steps))


def in_plain_loop(problem: Problem, after: Callable[[int], None], informed: bool = True) -> None:
    """Informed, it takes the same path as in a Trainer, in half the time."""
    constraint = _constraint(problem)
    for t in range(problem.steps):
        loss = _loss(problem, constraint, t)
        problem.optimizer.zero_grad()
        loss.backward()
        problem.optimizer.step()
        constraint.step(loss, progress=(t, problem.steps)) if informed else constraint.step()
        after(t)


def _changed(module: object, **constants: float) -> Method:
    return patch.multiple(module, **constants)(partial(in_plain_loop))


ABLATIONS = {
    "the first guess from the loss": _changed(automatic, FIRST_UNIT=1e-6),
    "the faster rate of the search": _changed(automatic, SEARCH_RATE=automatic.RATE),
    "its speeding up": _changed(automatic, SEARCH_RATE=automatic.FIRST_SEARCH_RATE),
    "waiting while on pace": _changed(lagrange, _DEADLINE=0.0),
    "ending the search": _changed(automatic, SEARCH_DECAY=0.0),
    "the unit following λ": _changed(automatic, UNIT_MEMORY=math.inf),
    "the bound on a spike": _changed(automatic, LARGEST_VALUE=1e300),
    "the lead": _changed(automatic, LEAD=0.0),
    "damping by the mean": _changed(automatic, SLOW_GAIN=0.0),
    "widening the band with noise": _changed(automatic, NOISE_WIDENING=0.0),
    "narrowing the band": _changed(automatic, BAND_DECAY=0.0),
    "the band in the integral's gain": _changed(automatic, BAND_SHARE=0.0),
}
METHODS: dict[str, Method] = {
    "default": in_trainer,
    "plain loop": in_plain_loop,
    "plain loop, step() alone": partial(in_plain_loop, informed=False),
    **{f"without {name}": method for name, method in ABLATIONS.items()},
}
