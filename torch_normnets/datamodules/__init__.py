"""Data to train norms and distances on."""

from torch_normnets.datamodules.graph_data import GraphDataModule
from torch_normnets.datamodules.hull_data import HullDataModule

__all__ = ["GraphDataModule", "HullDataModule"]
