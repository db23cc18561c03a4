"""All that is known about a model without its weights: its files, its identity and its tokenizer."""
