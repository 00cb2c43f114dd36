"""Constraint sets, projection and Lagrange multipliers. They need no Lightning."""

from torch_normnets.constraints.constrain import Handle, constrain
from torch_normnets.constraints.lagrange import LagrangeConstraint
from torch_normnets.constraints.sets import (
    Ball,
    Box,
    ConstraintSet,
    LowRank,
    NonNegative,
    Orthogonal,
    PositiveSemidefinite,
    Rotation,
    Shell,
    Simplex,
    Sparse,
    SpectralBall,
    Sphere,
)

__all__ = [
    "Ball",
    "Box",
    "ConstraintSet",
    "Handle",
    "LagrangeConstraint",
    "LowRank",
    "NonNegative",
    "Orthogonal",
    "PositiveSemidefinite",
    "Rotation",
    "Shell",
    "Simplex",
    "Sparse",
    "SpectralBall",
    "Sphere",
    "constrain",
]
