"""Runs a job's model on Ray workers. docs/cluster.md is the manual.

`run` replaces one step of the runner with a `driver`, which feeds each `worker` from one `queue`. The two
exchange `messages` through a `Backend`, and only `session` and `actors` import Ray.
"""
