"""What a replica runs: a task becomes a group of scored rollouts."""
