"""Tables out. `sink` is the interface, and `opening` picks the kind for a job's `output`."""
