"""Reading a run's samples, and each prompt's history, from its journal."""
