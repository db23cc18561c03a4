"""Reads a JSON Schema: `document` -> `clauses` -> `reader` -> `shapes`."""
