"""Stored answers, and setting a run's prompts against them."""
