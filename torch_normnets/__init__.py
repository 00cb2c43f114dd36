"""Limits on weights and learned norms for PyTorch Lightning.

The names here need only torch. `callbacks`, `datamodules`, `tasks` and `diagnostics` bring in
Lightning or matplotlib, and are imported apart.
"""

from torch_normnets import baselines, constraints
from torch_normnets.axioms import AxiomReport, check_axioms
from torch_normnets.constraints import LagrangeConstraint, constrain
from torch_normnets.distances import IQE, MRN, PQE, ConcaveDistance, Distance, Index, NormDistance
from torch_normnets.norms import DeepNorm, MahalanobisNorm, Norm, PolyhedralNorm, WideNorm

__all__ = [
    "IQE",
    "MRN",
    "PQE",
    "AxiomReport",
    "ConcaveDistance",
    "DeepNorm",
    "Distance",
    "Index",
    "LagrangeConstraint",
    "MahalanobisNorm",
    "Norm",
    "NormDistance",
    "PolyhedralNorm",
    "WideNorm",
    "baselines",
    "check_axioms",
    "constrain",
    "constraints",
]
