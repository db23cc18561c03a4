"""Right answers as people keep them: which column holds each field's, and what its cells mean."""
