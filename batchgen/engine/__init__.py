"""A continuous-batching, paged-KV engine. It knows no table or file, and this import loads no torch."""
