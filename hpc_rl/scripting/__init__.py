"""What a user's own program drives: `RolloutController` and `Trainer`."""
