"""What the login node checks before it submits a job, and what `hpc-rl check` tries."""
