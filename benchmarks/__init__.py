"""Benchmarks. `python -m benchmarks` runs them all."""

NAMES = (
    "distances",
    "heads",
    "units",
    "choice",
    "index",
    "projection",
    "optimum",
    "orthogonal",
    "lipschitz",
    "architectures",
    "interfaces",
    "budgets",
    "operations",
    "lagrange",
    "hulls",
    "graphs",
    "tables",
)
