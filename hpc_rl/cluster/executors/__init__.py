"""The executor interface, and the executor for this machine. Slurm's are in `cluster/slurm/`."""
