"""Trying a cluster before the first run."""
