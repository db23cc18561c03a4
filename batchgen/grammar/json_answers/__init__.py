"""JSON answers, from a schema's shapes: their grammar, closing, columns and description."""
