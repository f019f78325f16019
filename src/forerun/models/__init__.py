"""One file for each model family, and the code that reads any family's config and tensors."""
