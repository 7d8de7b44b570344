"""The sections of a job file, as typed settings with their defaults."""
