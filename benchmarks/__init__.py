"""Benchmarks. `python -m benchmarks` runs them all."""

NAMES = (
    "distances",
    "heads",
    "projection",
    "lipschitz",
    "architectures",
    "interfaces",
    "budgets",
    "operations",
    "lagrange",
    "hulls",
    "graphs",
)
