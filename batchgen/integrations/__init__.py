"""Thin layers over the runner and the engine. Nothing below imports them."""
