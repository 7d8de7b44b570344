"""The run directory: where each of a run's files lies, and how it is written and read."""
