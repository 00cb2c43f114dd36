"""Learned distances."""

from torch_normnets.distances.base import Distance
from torch_normnets.distances.from_norm import ConcaveDistance, NormDistance
from torch_normnets.distances.index import Index
from torch_normnets.distances.iqe import IQE
from torch_normnets.distances.mrn import MRN
from torch_normnets.distances.pqe import PQE

__all__ = ["IQE", "MRN", "PQE", "ConcaveDistance", "Distance", "Index", "NormDistance"]
