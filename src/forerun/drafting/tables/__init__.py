"""Draft tables: their format, where they start from, and how they are kept."""
