"""Ways to draft the next tokens."""
