"""The journal: the append-only record of tasks, batches and steps from which a run recovers."""
