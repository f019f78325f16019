"""From a name or a folder to one description of a model."""
