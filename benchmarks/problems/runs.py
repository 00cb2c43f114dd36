"""Scores of named methods on named problems, computed in worker processes."""

import contextlib
import json
import math
import warnings
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.problems import GROUPS
from benchmarks.problems.peers import SETTINGS
from benchmarks.problems.problem import Problem
from benchmarks.problems.scoring import Method, Score, best_fixed_rate, score

PROBLEMS = {make.__name__: make for group in GROUPS.values() for make in group}
BEST_RATE = "best fixed rate"


class Run(NamedTuple):
    problem: str
    method: str
    seeds: tuple[int, ...]
    scales: tuple[float, float] = (1.0, 1.0)
    """Of the loss and of the quantity."""
    steps: int | None = None
    """Fewer than the problem's own, to check that it runs."""


def scores(runs: Iterable[Run], workers: int, cache: Path | None = None) -> dict[Run, Score]:
    """`cache` is a file of earlier scores, which new ones are added to."""
    lines = cache.read_text().splitlines() if cache and cache.exists() else []
    known = {key: Score(*found) for key, found in map(json.loads, lines)}
    runs = list(runs)
    missing = [run for run in runs if repr(run) not in known]
    with contextlib.ExitStack() as stack:
        each = map
        if workers > 1:
            each = stack.enter_context(ProcessPoolExecutor(workers, get_context("spawn"))).map
        for run, found in zip(missing, each(_score, missing), strict=True):
            known[repr(run)] = found
            if cache:
                with cache.open("a") as file:
                    print(json.dumps([repr(run), found]), file=file)
    return {run: known[repr(run)] for run in runs}


def _score(run: Run) -> Score:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="lightning")
    make = partial(_problem, run)
    if run.method == BEST_RATE:
        return best_fixed_rate(make, run.seeds)
    try:
        return score(make, _method(run.method), run.seeds)
    except ValueError as error:  # Cooper refuses the values of a run that has diverged
        if not run.method.startswith("Cooper"):
            raise
        print(f"{run.problem}, {run.method}: {error}")
        return Score(math.inf, math.inf)


def _problem(run: Run) -> Problem:
    problem = PROBLEMS[run.problem]().rescaled(*run.scales)
    return replace(problem, steps=run.steps or problem.steps)


def _method(name: str) -> Method:
    for (_, label), settings in SETTINGS.items():
        if name.startswith(label):
            return settings[name.removeprefix(f"{label}: ")]
    from benchmarks.problems.ours import METHODS

    return METHODS[name]
