"""What the trainer's ranks run: the loop, the learner, checkpoints and publishing."""
