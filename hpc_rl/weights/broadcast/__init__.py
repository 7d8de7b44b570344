"""Weights that move by NCCL or gloo."""
