"""The DeepSpeed back end. No code outside this folder knows DeepSpeed."""
