"""Benchmarks. `python -m benchmarks` runs them all."""

NAMES = (
    "distances",
    "projection",
    "architectures",
    "interfaces",
    "budgets",
    "lagrange",
    "hulls",
    "graphs",
)
