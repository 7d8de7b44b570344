"""Text environments: the workflow that plays one, and adapters for libraries of them."""
