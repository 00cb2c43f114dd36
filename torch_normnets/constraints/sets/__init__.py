"""Sets with a known nearest point."""

from torch_normnets.constraints.sets.ball import Ball
from torch_normnets.constraints.sets.base import ConstraintSet
from torch_normnets.constraints.sets.box import Box, NonNegative
from torch_normnets.constraints.sets.shell import Shell, Sphere
from torch_normnets.constraints.sets.simplex import Simplex
from torch_normnets.constraints.sets.sparse import Sparse
from torch_normnets.constraints.sets.spectral import (
    LowRank,
    Orthogonal,
    PositiveSemidefinite,
    Rotation,
    SpectralBall,
)

__all__ = [
    "Ball",
    "Box",
    "ConstraintSet",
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
]
