"""Trying a language job before it is submitted, for `hpc-rl check`."""
