"""Running programs that a model wrote, without the user's files, variables or network."""
