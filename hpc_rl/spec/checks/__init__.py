"""The checks of a job that go beyond the types of its keys. `job.checked_job` runs them all."""
