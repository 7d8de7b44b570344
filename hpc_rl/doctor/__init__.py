"""Trying a cluster, and drafting its site profile."""
