"""What the trainer runs: a batch of groups becomes losses, and the weights become an export."""
