"""The job file: its typed sections, and how it is read, checked and overridden."""
