"""What every process needs to know about the model: its files, tokens and chat template."""
