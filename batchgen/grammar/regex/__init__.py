"""Regular expressions, as trees over sets of characters."""
