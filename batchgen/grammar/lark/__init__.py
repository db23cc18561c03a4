"""A job's own grammar: its text, its rules as trees, and a parser that owes nothing to llguidance."""
