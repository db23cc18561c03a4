"""A student that learns from the model or from labels, and the test that bounds its disagreement."""
