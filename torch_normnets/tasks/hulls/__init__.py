"""Fitting a norm to points on its unit sphere."""
