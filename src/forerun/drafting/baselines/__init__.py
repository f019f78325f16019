"""Published drafters to compare with."""
