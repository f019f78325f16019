"""From a name or a path to bytes, and from bytes to metadata and tensors."""
