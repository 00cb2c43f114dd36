"""Constrained problems, scored on the limit and on the model that results."""

from benchmarks.problems import core, further, set_aside

GROUPS = {"core": core.PROBLEMS, "further": further.PROBLEMS, "set aside": set_aside.PROBLEMS}
