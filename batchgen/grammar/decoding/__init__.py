"""Token masks for any grammar, and one answer's way through them."""
