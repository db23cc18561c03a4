"""Tables in. `source` is the interface, and `opening` picks the kind for a job's `input`."""
