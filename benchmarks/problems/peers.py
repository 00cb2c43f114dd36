"""Cooper and humancompatible-train as methods, each over a grid of its settings."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from benchmarks.problems.problem import Problem
from benchmarks.problems.scoring import Method, sign_of

_EQUALITY_PENALTY = 10.0
"""As in the sweep of fixed rates: an equality needs an augmented term."""


def _excesses(problem: Problem, t: int) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the stand-in's violation and the measured one. An absent entry has none."""
    loss, quantity, measured = problem.batch(t)
    soft, true = (
        sign_of(problem) * (x - problem.limit_at(t))
        for x in (quantity, quantity if measured is None else measured)
    )
    return loss, soft.where(soft.isfinite(), 0), true.detach().nan_to_num()


def with_cooper(problem: Problem, after: Callable[[int], None], **gains: float) -> None:
    """Dual SGD given `lr` alone, and else νPI."""
    import cooper

    class Constrained(cooper.ConstrainedMinimizationProblem):
        def compute_cmp_state(self, t: int) -> object:
            loss, soft, true = _excesses(problem, t)
            state = cooper.ConstraintState(violation=soft, strict_violation=true)
            return cooper.CMPState(loss=loss, observed_constraints={self.limit: state})

    kind, options = cooper.ConstraintType.INEQUALITY, {}
    if problem.kind == "equals":
        kind = cooper.ConstraintType.EQUALITY
        weight = cooper.penalty_coefficients.DensePenaltyCoefficient(
            torch.tensor(_EQUALITY_PENALTY)
        )
        formulation = cooper.formulations.AugmentedLagrangian
        options = {"formulation_type": formulation, "penalty_coefficient": weight}
    cmp, multiplier = Constrained(), cooper.multipliers.DenseMultiplier(len(problem.limit))
    cmp.limit = cooper.Constraint(kind, multiplier=multiplier, **options)
    dual_class = torch.optim.SGD if len(gains) == 1 else cooper.optim.nuPI
    dual = dual_class(cmp.dual_parameters(), maximize=True, **gains)
    optimizer = cooper.optim.AlternatingDualPrimalOptimizer(cmp, problem.optimizer, dual)
    for t in range(problem.steps):
        optimizer.roll(compute_cmp_state_kwargs={"t": t})
        after(t)


def with_humancompatible(
    problem: Problem, after: Callable[[int], None], *, name: str, **options: float
) -> None:
    from humancompatible.train import dual_optim

    is_inequality = problem.kind != "equals"
    if not is_inequality:
        options["penalty"] = _EQUALITY_PENALTY
    dual = getattr(dual_optim, name)(m=len(problem.limit), is_ineq=is_inequality, **options)
    for t in range(problem.steps):
        loss, soft, true = _excesses(problem, t)
        problem.optimizer.zero_grad()
        dual.forward_update(loss, true + soft - soft.detach()).backward()
        problem.optimizer.step()
        after(t)


SETTINGS: dict[tuple[str, str], dict[str, Method]] = {
    ("cooper", "Cooper, SGD"): {
        f"lr={lr}": partial(with_cooper, lr=lr) for lr in (3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
    },
    ("cooper", "Cooper, nuPI"): {
        f"Ki={ki}, Kp={kp}": partial(with_cooper, lr=1.0, Ki=ki, Kp=kp, ema_nu=0.5)
        for ki, kp in product((1e-2, 3e-2, 0.1), (0.3, 1.0, 3.0))
    },
    ("humancompatible", "humancompatible-train"): {
        **{
            f"ALM, lr={lr}, penalty={penalty}": partial(
                with_humancompatible, name="ALM", lr=lr, penalty=penalty
            )
            for lr, penalty in product((1e-2, 3e-2, 0.1), (0.0, 1.0))
        },
        **{
            f"nuPI, ki={ki}": partial(with_humancompatible, name="nuPI", ki=ki)
            for ki in (1e-2, 3e-2, 0.1)
        },
    },
}
"""For each module and label, the settings to choose from."""
