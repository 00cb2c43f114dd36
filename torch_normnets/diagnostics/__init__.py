"""Metrics and plots."""

from torch_normnets.diagnostics.contours import ContourRow, contour_figure
from torch_normnets.diagnostics.metrics import Distortion, RelativeError, TriangleViolations

__all__ = ["ContourRow", "Distortion", "RelativeError", "TriangleViolations", "contour_figure"]
