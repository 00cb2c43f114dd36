"""Trains a problem with some method, and judges the result against the best fixed rate."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.problems.problem import Problem

RATES = (1e-3, 1e-2, 3e-2, 0.1, 0.3, 1, 10)

Method = Callable[[Problem, Callable[[int], None]], None]
"""Trains a problem, and calls its second argument after each step."""


class Score(NamedTuple):
    """Means over the last fifth of a run and over seeds, for the entry that is most violated."""

    violation: float
    cost: float


def sign_of(problem: Problem) -> int:
    return -1 if problem.kind == "min_value" else 1


def score(make: Callable[[], Problem], method: Method, seeds: Iterable[int]) -> Score:
    runs = []
    for seed in seeds:
        torch.manual_seed(seed)
        problem = make()
        runs.append(_last_fifth(problem, method))
    means = torch.stack(runs).mean(0)
    excess = means[:-1].abs() if problem.kind == "equals" else sign_of(problem) * means[:-1]
    return Score(*(x.nan_to_num(math.inf, math.inf).item() for x in (excess.max(), means[-1])))


def best_fixed_rate(make: Callable[[], Problem], seeds: Iterable[int]) -> Score:
    """The lowest cost among the rates that keep the limit, or else the nearest miss."""
    slack = make().slack
    scores = [score(make, textbook(lr), seeds) for lr in RATES]
    return min(scores, key=lambda found: (max(found.violation, slack), found.cost))


def passes(problem: Problem, found: Score, best: Score) -> bool:
    allowed = best.cost + 0.1 * abs(best.cost) + problem.floor
    return found.violation <= problem.slack and found.cost <= allowed


def textbook(lr: float) -> Method:
    """λ ← max(0, λ + lr·e), written out. Equalities get an augmented term, as they need one."""

    def train(problem: Problem, after: Callable[[int], None]) -> None:
        sign, is_equality = sign_of(problem), problem.kind == "equals"
        multiplier = torch.zeros(len(problem.limit))
        for t in range(problem.steps):
            loss, quantity, measured = problem.batch(t)
            seen = (quantity if measured is None else measured).detach()
            excess = sign * (seen - problem.limit_at(t)).nan_to_num()
            weight = multiplier + 10 * excess * is_equality
            problem.optimizer.zero_grad()
            (loss + sign * weight @ quantity.where(quantity.isfinite(), 0)).backward()
            problem.optimizer.step()
            multiplier = multiplier + lr * problem.unit * excess
            multiplier = multiplier if is_equality else multiplier.relu()
            after(t)

    return train


def _last_fifth(problem: Problem, method: Method) -> Tensor:
    limit, rows = torch.tensor(problem.limit), []

    @torch.no_grad()
    def after(t: int) -> None:
        if problem.scheduler:
            problem.scheduler.step()
        if t >= 0.8 * problem.steps and t % max(1, problem.steps // 100) == 0:
            quantity, cost = problem.truth()
            rows.append(
                torch.cat([(quantity - limit) / limit.abs().where(limit != 0, 1), cost[None]])
            )

    method(problem, after)
    return torch.stack(rows).mean(0)
