"""The Answerer whose engines are on Ray workers. docs/cluster.md is the manual.

`answerer` starts a `driver`, which feeds each `worker` of a `pool` from one `queue`. The two exchange
`messages` through a `Backend`, and only `session` and `actors` import Ray.
"""
