"""Importers of the drafters that others publish, and how a model finds its own."""
