"""The commands of `hpc-rl`, which parse, call and print. `main` says which file has each."""
