"""All that hpc-rl knows of Slurm: its commands, variables, options, job states and output."""
