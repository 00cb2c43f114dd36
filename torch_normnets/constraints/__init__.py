"""Constraint sets, projection and Lagrange multipliers. They need no Lightning."""

from torch_normnets.constraints.constrain import Handle, constrain
from torch_normnets.constraints.lagrange import LagrangeConstraint
from torch_normnets.constraints.sets import (
    Ball,
    Box,
    ConstraintSet,
    NonNegative,
    Orthogonal,
    Shell,
    Simplex,
    SpectralBall,
    Sphere,
)

__all__ = [
    "Ball",
    "Box",
    "ConstraintSet",
    "Handle",
    "LagrangeConstraint",
    "NonNegative",
    "Orthogonal",
    "Shell",
    "Simplex",
    "SpectralBall",
    "Sphere",
    "constrain",
]
