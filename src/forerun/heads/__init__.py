"""Trained heads: their design, their files, and their arithmetic in PyTorch."""
