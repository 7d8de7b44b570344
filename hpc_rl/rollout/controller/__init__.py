"""The controller, which gives replicas their tasks and weights. Runs and scripts share it."""
