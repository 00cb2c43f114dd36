"""LightningModules that hold training recipes, and functions that run them in one call."""

from torch_normnets.tasks.distance_regression import DistanceRegression
from torch_normnets.tasks.graphs.fit_distances import fit_distances
from torch_normnets.tasks.graphs.fit_graph import fit_graph
from torch_normnets.tasks.graphs.graph_distance import GraphDistance
from torch_normnets.tasks.graphs.landmarks import LandmarkEmbedding
from torch_normnets.tasks.hulls.fit_polytope import fit_polytope
from torch_normnets.tasks.hulls.norm_regression import NormRegression, fit_norm

__all__ = [
    "DistanceRegression",
    "GraphDistance",
    "LandmarkEmbedding",
    "NormRegression",
    "fit_distances",
    "fit_graph",
    "fit_norm",
    "fit_polytope",
]
