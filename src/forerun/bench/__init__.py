"""Is it faster here, and the same? Drafters side by side, and what the machine can do."""
