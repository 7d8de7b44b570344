"""The entry point of each process that a job runs: trainer, controller, replica and node."""
