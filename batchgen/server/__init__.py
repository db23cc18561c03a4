"""The Answerer that asks an OpenAI-compatible chat server."""
