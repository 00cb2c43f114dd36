"""Learned norms."""

from torch_normnets.norms.base import Norm
from torch_normnets.norms.deep import DeepNorm
from torch_normnets.norms.polyhedral import PolyhedralNorm
from torch_normnets.norms.pooling import Pooling
from torch_normnets.norms.wide import MahalanobisNorm, WideNorm

__all__ = ["DeepNorm", "MahalanobisNorm", "Norm", "PolyhedralNorm", "Pooling", "WideNorm"]
