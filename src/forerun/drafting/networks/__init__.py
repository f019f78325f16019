"""The networks that can draft."""
