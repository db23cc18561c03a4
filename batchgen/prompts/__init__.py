"""The way from a row to token ids: its template, the chat template, then the tokenizer."""
