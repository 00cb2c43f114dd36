"""Fitting the costs of a graph or of a table."""
