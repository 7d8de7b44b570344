"""Weights that move through the shared filesystem, whole or as deltas."""
