"""Benchmarks. `python -m benchmarks` runs them all."""

NAMES = (
    "distances",
    "heads",
    "projection",
    "architectures",
    "interfaces",
    "budgets",
    "lagrange",
    "hulls",
    "graphs",
)
