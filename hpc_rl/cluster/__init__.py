"""A run's jobs: what they ask for, how they are submitted, and how dead ones are replaced.

`plan` decides which jobs should exist, and `reconcile` submits and cancels jobs to match. That is
where a dead trainer or replica job is replaced. Only `slurm/` knows Slurm.
"""
