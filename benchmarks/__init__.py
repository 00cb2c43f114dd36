"""Benchmarks. `python -m benchmarks` runs them all."""

NAMES = (
    "distances",
    "heads",
    "projection",
    "architectures",
    "interfaces",
    "budgets",
    "operations",
    "lagrange",
    "hulls",
    "graphs",
)
