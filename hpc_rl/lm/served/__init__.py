"""Frozen judges, reward models and teachers: how they are called, and what answers."""
