"""Training heads: the model answers prompts, and the heads learn from what it computed."""
