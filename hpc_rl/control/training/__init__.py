"""What a control job's trainer runs: advantages and the PPO objective."""
