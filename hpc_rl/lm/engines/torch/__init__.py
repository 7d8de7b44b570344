"""The torch engine: any `transformers` causal model, run in the replica's own process."""
