"""Text as people write it: files in any encoding, YAML, lengths of time and misspelt names."""
