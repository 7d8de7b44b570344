"""The parts of the controller that only a training run has."""
