"""Runs transformers' own code for a model, with batchgen's paged attention and matrices plugged in."""
