"""Lightning callbacks. They say when; `torch_normnets.constraints` says what."""

from torch_normnets.callbacks.budget import NormBudget
from torch_normnets.callbacks.dual_ascent import DualAscent
from torch_normnets.callbacks.feasible import FeasibleCheckpoint
from torch_normnets.callbacks.heads import AxiomMonitor, ContourLogger
from torch_normnets.callbacks.lipschitz import Lipschitz
from torch_normnets.callbacks.norm_monitor import ParameterNormMonitor
from torch_normnets.callbacks.penalty import NormPenalty
from torch_normnets.callbacks.projection import MaxNorm, Projection

__all__ = [
    "AxiomMonitor",
    "ContourLogger",
    "DualAscent",
    "FeasibleCheckpoint",
    "Lipschitz",
    "MaxNorm",
    "NormBudget",
    "NormPenalty",
    "ParameterNormMonitor",
    "Projection",
]
