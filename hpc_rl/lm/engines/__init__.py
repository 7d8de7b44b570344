"""Inference engines, which sample tokens on a replica. `ENGINES` in spec lists them."""
