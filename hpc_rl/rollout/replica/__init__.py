"""What a replica's process runs: its connection, its actor and its weights."""
