"""The decode loop and its parts. Knows token ids and NumPy, and nothing of models or text."""
